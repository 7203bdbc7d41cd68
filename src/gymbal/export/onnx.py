"""`to_onnx`: tracing a pipeline, and joining it to a policy's graph."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal._utils.files import as_path, write_whole
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, UsageError, import_extra
from gymbal.export.commands import write_commands
from gymbal.export.fitting import fit, sensors
from gymbal.export.graph import LEAST_OPSET, Graph, Node
from gymbal.export.runtime import NEXT, POLICY, PRODUCER, STATE, Model
from gymbal.export.symbols import ROWS, Symbol, astype, in_each_row
from gymbal.export.verify import verify
from gymbal.transforms.base import Transform, plan_of
from gymbal.transforms.builtin.agents import AgentId
from gymbal.transforms.context import Context
from gymbal.transforms.memory import HAS_BEGUN, StreamContext
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.plan import Plan
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import box, under


def to_onnx(
    pipeline: Pipeline, path: str | os.PathLike[str], policy: str | os.PathLike[str] = "policy.onnx"
) -> None:
    """Write one ONNX graph from raw observations to raw actions: the pipeline, the policy, and the inverse.

    In both graphs the first axis is the batch, inputs are named by sample key, and the output is `action`.
    A frame stack adds inputs `state.*`, which are zeros when an episode begins, and after that the outputs
    `next_state.*` of the step before.

    Args:
        pipeline: The pipeline that the policy was trained with.
        path: The file to write.
        policy: The ONNX file of the bare policy, which works in the model's units.

    Raises:
        UsageError: A transform cannot be exported, the policy does not fit the pipeline, or the graph
            disagrees with the two on random samples. Nothing is written then.
    """
    export(pipeline, path, policy)


def export(pipeline: Pipeline, path: str | os.PathLike[str], policy: str | os.PathLike[str]) -> Model:
    """`to_onnx`, which also returns the graph that it wrote."""
    if not isinstance(pipeline, Transform):
        raise UsageError(f"to_onnx takes a Pipeline, not {type(pipeline).__name__}")
    target, source = as_path(path), as_path(policy)
    bare = Model.load(source)
    parts = source, as_path(f"{source}.data")  # torch keeps the weights there
    if os.path.exists(target) and any(part.exists() and target.samefile(part) for part in parts):
        raise UsageError(f"{target} is the policy itself, which would be lost: choose another path")
    pipeline, actions = fit(pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline), bare)
    spaces = sensors(pipeline.spaces)
    for stage in pipeline.transforms:
        if isinstance(stage, AgentId):
            spaces.setdefault("agent", box(0, stage.arguments["agents"] - 1, (), np.int64))
    proto = _prefixed(bare)
    graph = Graph(_opset(proto))
    inputs = {key: _input(graph, key, space.shape, space.dtype) for key, space in spaces.items()}
    with np.errstate(all="ignore"):  # the examples are zeros
        outputs = _trace_with_state(plan_of(pipeline), graph, inputs, bare, actions)
    try:
        whole = Model(_join(graph, proto, inputs, outputs), "the exported graph")
        verify(whole, pipeline, bare, spaces)
    except (UsageError, FormatError) as error:
        foreign = [stage for stage in pipeline.transforms if not type(stage).__module__.startswith("gymbal.")]
        cause = "".join(f". {stage!r} may be one that cannot be exported" for stage in foreign)
        raise UsageError(f"{error}{cause}") from error
    write_commands(whole.proto, pipeline)
    write_whole(target, whole.proto.SerializeToString())
    return whole


def _trace_with_state(
    plan: Plan, graph: Graph, inputs: dict[str, Symbol], policy: Model, actions: dict[str, Array]
) -> dict[str, Symbol]:
    """The outputs of the graph. The row state on which the actions depend joins them, and `inputs`."""
    # A first trace, which is thrown away, shows what the stages remember.
    scratch, trial = Graph(graph.opset), StreamContext(ROWS)
    examples = {key: Symbol(scratch, key, x.example) for key, x in inputs.items()}
    _trace(plan, scratch, examples, policy, actions, trial)
    sample, context, slots = dict(inputs), StreamContext(ROWS), {}
    remembered = [slot for slot, x in trial.state.items() if isinstance(x, Symbol)]
    for slot in [each for own in remembered for each in (own, own + HAS_BEGUN) if each in trial.state]:
        name, x = STATE + slot.partition(".")[2], trial.state[slot]
        while name in inputs:  # a key that is stacked twice
            name += ".again"
        slots[name] = slot
        context.state[slot] = inputs[name] = _input(graph, name, x.shape[1:], x.dtype)
    outputs = _trace(plan, graph, sample, policy, actions, context)
    while needed := slots.keys() & graph.needs(y.name for y in outputs.values()):
        for name in [name for name in slots if name in needed]:
            y = context.state[slots.pop(name)]
            outputs[NEXT + name] = y if isinstance(y, Symbol) else in_each_row(y[0], inputs[name])
    return outputs


def _trace(
    plan: Plan, graph: Graph, sample: Sample, policy: Model, actions: dict[str, Array], context: Context
) -> dict[str, Symbol]:
    """The raw actions for the symbols in `sample`."""
    _follow(plan, plan.forward, sample, context)
    for key, port in policy.inputs.items():
        graph.add("Identity", astype(sample[key], port.dtype).name, output=POLICY + key)
    reads, writes = ([POLICY + key for key in keys] for keys in (policy.inputs, actions))
    graph.nodes.append(Node(POLICY, reads, writes, {}))
    sample = {key: Symbol(graph, POLICY + key, y) for key, y in actions.items()}
    _follow(plan, plan.inverse, sample, context)
    return {key: sample[key] for key in under("action", sample)}


def _input(graph: Graph, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Symbol:
    return Symbol(graph, name, np.zeros((ROWS, *shape), dtype))


def _follow(plan: Plan, way: Callable[[Sample, Context], object], sample: Sample, context: Context) -> None:
    """Run one direction of the plan, and name the stage that cannot be traced."""
    try:
        way(sample, context)
    except Exception as error:
        stage = next(link.stage for link in plan.links if link.scope == context.scope)
        raise UsageError(f"{stage!r} cannot be exported: {error}") from error
    for key, x in sample.items():
        if not isinstance(x, Symbol):
            stages = " or ".join(repr(link.stage) for link in plan.links if key in link.reads + link.writes)
            raise UsageError(f"{stages} cannot be exported: its result does not come from its input")


def _opset(proto: Any) -> int:
    return next((int(each.version) for each in proto.opset_import if each.domain in ("", "ai.onnx")), 0)


def _prefixed(policy: Model) -> Any:
    onnx, proto = import_extra("onnx", "onnx"), policy.proto
    if _opset(proto) < LEAST_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, LEAST_OPSET)
        except RuntimeError as error:
            raise UsageError(
                f"export {policy.name} again, with opset {LEAST_OPSET} or later: {error}"
            ) from error
    return onnx.compose.add_prefix(proto, POLICY, rename_functions=False)


def _join(graph: Graph, policy: Any, inputs: dict[str, Symbol], outputs: dict[str, Symbol]) -> Any:
    """Put the traced nodes around the policy's. An input that nothing reads is left out."""
    onnx = import_extra("onnx", "onnx")
    helper, code_of = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype
    for name, symbol in outputs.items():
        graph.add("Identity", symbol.name, output=name)
    needed, nodes = graph.needs(outputs), []
    for operator, reads, writes, attributes in graph.nodes:
        if operator == POLICY:
            nodes += policy.graph.node
        elif writes[0] in needed:
            settings = {name: code_of(value) if name == "to" else value for name, value in attributes.items()}
            nodes.append(helper.make_node(operator, reads, writes, **settings))
    weights = [onnx.numpy_helper.from_array(x, name) for name, x in graph.constants.items() if name in needed]
    ins, outs = (
        [
            helper.make_tensor_value_info(name, code_of(x.dtype), ["batch", *x.shape[1:]])
            for name, x in side.items()
            if name in needed
        ]
        for side in (inputs, outputs)
    )
    joined = helper.make_graph(nodes, PRODUCER, ins, outs, [*weights, *policy.graph.initializer])
    joined.sparse_initializer.extend(policy.graph.sparse_initializer)
    return helper.make_model(
        joined,
        producer_name=PRODUCER,
        ir_version=max(policy.ir_version, 7),  # that of LEAST_OPSET
        opset_imports=policy.opset_import,
        functions=policy.functions,
    )
