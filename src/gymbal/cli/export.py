"""The command `gymbal export`."""

from __future__ import annotations

from typing import Annotated

from gymbal.cli.options import Import, argument, import_transforms, option
from gymbal.cli.terminal import plain, print_table, say
from gymbal.export import onnx
from gymbal.transforms.pipeline import Pipeline


def export(
    pipeline: Annotated[str, argument("PIPELINE", "A saved pipeline.")],
    out: Annotated[str, argument("OUT.onnx", "The file to write.")],
    policy: Annotated[str, option("FILE.onnx", "The bare policy.")] = "policy.onnx",
    module: Import = None,
) -> None:
    """Write a pipeline and a policy as one ONNX graph, from raw observations to raw actions."""
    import_transforms(module)
    model = onnx.export(Pipeline.load(pipeline), out, policy)
    ports = [
        [plain(name), side, f"{port.dtype}[{', '.join(['batch', *map(str, port.shape)])}]"]
        for side, each in (("input", model.inputs), ("output", model.outputs))
        for name, port in each.items()
    ]
    say(f"{out}: it agrees with the pipeline and the policy")
    print_table(["name", "", "type"], ports)
