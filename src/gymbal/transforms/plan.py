"""`Plan`: the stages of a pipeline, and what each reads and writes. All ways to run a pipeline share it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from gymbal.arrays.backend import Tensor, cast, dtype_of, is_numpy
from gymbal.arrays.tracing import JITTED, is_carrying_state, is_under_jit
from gymbal.core.errors import UsageError
from gymbal.core.text import is_text
from gymbal.transforms.context import Context, NoMemoryError
from gymbal.transforms.guards import run_watched
from gymbal.transforms.memory import StreamContext
from gymbal.transforms.route import Route, RouteStep, numpy_route
from gymbal.transforms.samples import Hop, Sample, SampleCheck
from gymbal.transforms.spaces import Space, Spaces, all_under, root_of

if TYPE_CHECKING:
    from gymbal.transforms.base import Transform


class Link(NamedTuple):
    """A stage in its place. Until it is bound, it has no spaces, and its keys may name nests."""

    stage: Transform
    scope: str
    """The prefix of the names of its row state."""
    before: Spaces
    after: Spaces
    reads: list[str]
    writes: list[str]

    @property
    def roots(self) -> set[str]:
        """The roots of all that it reads, writes or drops."""
        return set(map(root_of, [*self.reads, *self.writes, *(self.before.keys() ^ self.after.keys())]))


class Plan:
    """Runs stages over a sample. If they are bound, `flow` has the spaces before each, and after the last."""

    def __init__(self, stages: Sequence[Transform], flow: Sequence[Spaces] | None = None) -> None:
        self.stages, self.is_bound = tuple(stages), flow is not None
        self._flow = flow or [{}] * (len(stages) + 1)
        self.input_spaces, self.output_spaces = self._flow[0], self._flow[-1]
        self.links = [self._link(index) for index in range(len(stages))]
        self._forward_links = self._inverse_links = self.links
        self._batch_route = Route()

    @cached_property
    def inputs(self) -> SampleCheck:
        """The check of a sample on its way forward."""
        return SampleCheck([Hop(link.stage.keys, link.reads, link.writes) for link in self.links], self._flow)

    @cached_property
    def outputs(self) -> SampleCheck:
        """The check of a sample on its way back."""
        hops = [
            Hop(link.stage.out_keys or link.stage.keys, [*link.writes, *link.stage.out_keys], link.reads)
            for link in reversed(self.links)
        ]
        return SampleCheck(hops, self._flow[::-1])

    @cached_property
    def _history_scopes(self) -> frozenset[str]:
        scopes, kept = set(), set[str]()
        for link in reversed(self.links):
            if not kept.isdisjoint(link.writes):
                scopes.add(link.scope)
            if link.stage.history or link.scope in scopes:
                kept.update(link.reads)
        return frozenset(scopes)

    @property
    def salt(self) -> str:
        """What sets its random draws apart from those of another pipeline with the same seed."""
        return repr([(type(stage).__name__, stage.keys) for stage in self.stages])

    def forward(self, sample: Sample, context: Context) -> list[RouteStep]:
        """Run the stages over a checked sample, in place. Returns the steps of a `Route` like it."""
        route: list[RouteStep] = []
        context.history_scopes = self._history_scopes
        for link in self._forward_links:
            given = dict(sample)
            if _can_run(link, sample, is_inverse=False):
                steps = _run(link, sample, context, is_inverse=False)
                if not _conform(link, given, sample):
                    steps = [(link.scope, None, partial(_apply_and_conform, link))]
                route += steps
        return route

    def forward_batch(self, sample: Mapping[str, Any]) -> Sample:
        """The result for a plain batch. One like the last follows its route, and needs no checks."""
        route = self._batch_route
        if route.fits(sample):
            result = dict(sample)
            route.follow(result, Context())
        else:
            result = self.inputs.check(sample)
            self._batch_route = numpy_route(sample, self.forward(result, Context()))
        return result

    def inverse(self, sample: Sample, context: Context) -> list[RouteStep]:
        """Run the inverses over a checked sample, in place. Returns the steps of a `Route` like it."""
        route: list[RouteStep] = []
        for link in reversed(self._inverse_links):
            if _can_run(link, sample, is_inverse=True):
                route += _run(link, sample, context, is_inverse=True)
        return route

    def context_after(self, given: Mapping[str, Any], rows: int | None = None) -> Context:
        """A new context, through which the raw sample `given` has gone as far as any stage with an anchor."""
        context = StreamContext(rows)
        last = max((index for index, stage in enumerate(self.stages) if stage.extra_keys), default=-1)
        self.first_stages(last + 1).forward(self.inputs.check(given), context)
        return context

    def first_stages(self, count: int) -> Plan:
        """The plan of the first `count` stages."""
        return Plan(self.stages[:count], self._flow[: count + 1] if self.is_bound else None)

    def with_only(self, link: Link) -> Plan:
        """The plan that takes a sample forward through one of the links."""
        plan = Plan(self.stages, self._flow)
        plan._forward_links = [link]
        return plan

    def for_control(self) -> Plan:
        """The plan for an Env or a graph, where observations and rewards go only forward and actions back."""
        plan = Plan(self.stages, self._flow)
        backward = [link for link in self.links if link.roots - {"observation", "reward"}]
        for link in backward:
            if link.stage.inverse_kind == "absent" and (actions := all_under(["action"], link.writes)):
                raise _no_inverse(link, actions[0])
            for key in all_under(["action"], link.before):
                if key not in link.after and key not in link.reads:
                    raise UsageError(f"{link.stage!r} drops {key}, which the Env needs")
        plan._forward_links = [link for link in self.links if link.roots - {"action"}]
        plan._inverse_links = backward
        return plan

    def for_chunks(self) -> tuple[Plan, Plan | None]:
        """This plan without the inverses that belong to each step, and the plan of those, if it has any."""
        links = self._inverse_links
        count = max((end for end, link in enumerate(links, 1) if link.stage.inverts_each_step), default=0)
        if not count:
            return self, None
        for link in links[:count]:
            if not link.stage.inverts_each_step:
                raise UsageError(
                    f"{links[count - 1].stage!r} acts on each step, but {link.stage!r} on a whole chunk: put "
                    "it before that in the pipeline"
                )
        for_chunk, for_step = copy(self), copy(self)
        for_chunk._inverse_links, for_step._inverse_links = links[count:], links[:count]
        return for_chunk, for_step

    def _link(self, index: int) -> Link:
        stage, before, after = self.stages[index], self._flow[index], self._flow[index + 1]
        reads, writes = [*stage.keys, *stage.extra_keys], list(stage.out_keys or stage.keys)
        if self.is_bound:
            reads = [*(stage.spaces or ()), *all_under(stage.extra_keys, before)]
            writes = all_under([*writes, *(key for key in after if key not in before)], after)
        return Link(stage, f"stage{index}.", before, after, reads, writes)


def _can_run(link: Link, sample: Sample, is_inverse: bool) -> bool:
    """False for a stage that lacks spaces or an inverse, and an error if the sample has one of its keys."""
    lacks_spaces = link.stage.needs_space and link.stage.spaces is None
    if not lacks_spaces and not (is_inverse and link.stage.inverse_kind == "absent"):
        return True
    if not (found := all_under(link.writes if is_inverse else link.stage.keys, sample)):
        return False
    if lacks_spaces:
        raise UsageError(
            f"{link.stage!r} needs spaces: use Pipeline(..., spaces=...), .bind(spaces) or Transformed"
        )
    raise _no_inverse(link, found[0])


def _run(link: Link, sample: Sample, context: Context, is_inverse: bool) -> list[RouteStep]:
    """Run one direction of one stage. Returns the steps that do the same again."""
    stage, context.scope = link.stage, link.scope
    method, prepare = (stage.invert, stage.prepare_inverse) if is_inverse else (stage.apply, stage.prepare)
    cleared = stage._cleared_keys[is_inverse]
    if stage.learns and not is_carrying_state() and any(map(is_under_jit, sample.values())):
        JITTED.add(id(stage))
    steps: list[RouteStep] = []

    def by_key(sample: Sample, context: Context) -> None:
        for key in stage.keys_in(sample):
            function = prepare(sample[key], key, context)
            sample[key] = function(sample[key])
            steps.append((link.scope, key, function))

    try:
        if stage._works_by_key(method):
            run_watched(stage, cleared, by_key, sample, context)
            return steps
        keys = list(sample)
        run_watched(stage, cleared, method, sample, context)
    except NoMemoryError as error:
        raise UsageError(f"{stage!r} {error}") from None
    is_cleared = cleared.issuperset(keys)
    return [(link.scope, None, method if is_cleared else partial(run_watched, stage, cleared, method))]


def _apply_and_conform(link: Link, sample: Sample, context: Context) -> None:
    given = dict(sample)
    link.stage.apply(sample, context)
    _conform(link, given, sample)


def _conform(link: Link, given: Sample, sample: Sample) -> bool:
    """Check each result of a stage, and cast it to its space. Returns whether all were right as they came."""
    is_as_declared = all(
        is_numpy(given[key]) and given[key].dtype == link.before[key].dtype
        for key in link.reads
        if key in given and key in link.before
    )
    is_right = True
    for key, space in link.after.items():
        y = sample.get(key)
        if y is None or y is given.get(key):
            continue
        if key not in link.writes:
            raise UsageError(f"{link.stage!r} changed {key}, which is not among its `keys` or `out_keys`")
        if isinstance(y, str) and is_text(space):
            continue
        if not hasattr(y, "shape") or tuple(y.shape)[max(y.ndim - len(space.shape), 0) :] != space.shape:
            came = tuple(y.shape) if hasattr(y, "shape") else type(y).__name__
            raise UsageError(f"{link.stage!r} gave {came} for {key}, but its space has shape {space.shape}")
        if is_as_declared and dtype_of(y) != space.dtype:
            sample[key] = cast_to_space(link.stage, y, key, space)
            is_right = False
    return is_right


def cast_to_space(stage: Transform, y: Tensor, key: str, space: Space) -> Tensor:
    """A stage's result in the dtype of its space. Floats for whole numbers are refused."""
    if dtype_of(y) == space.dtype:
        return y
    if space.dtype.kind != "f" and dtype_of(y).kind == "f":
        raise UsageError(f"{stage!r}: forward of {key} gave {y.dtype}, but its `space` says {space.dtype}")
    return cast(y, space.dtype)


def _no_inverse(link: Link, key: str) -> UsageError:
    return UsageError(f"{key} cannot be inverted: {link.stage!r} has no inverse")
