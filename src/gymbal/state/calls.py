"""What the code behind `step` and `reset` may call: a global generator, or a reader of pygame's pixels.

The code is followed by the names that it mentions, so no step pays for this, and a rare draw is found too.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from gymbal.state.kinds import Kind, is_standard, package_of
from gymbal.state.source_code import GLOBAL_GENERATORS, codes_in, functions_in, uses_of

_ENTRIES = ("step", "reset", "__call__", "__next__", "__getitem__", "forward", "apply")
_LIBRARIES = frozenset(
    [
        *("numpy", "scipy", "pandas", "torch", "jax", "pygame", "gym", "gymnasium", "gymbal"),
        *("pettingzoo", "mpe2", "rlcard", "dm_control", "flatland", "mani_skill", "mjlab"),
    ]
)
"""The packages that mention such calls without making them, as MPE does for noise that is switched off."""

_NO_DRAWS = frozenset(["seed", "get_state", "set_state", "getstate", "setstate"])
_TORCH_DRAWS = frozenset(
    [
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"),
        *("bernoulli", "multinomial", "poisson"),
    ]
)
_TENSOR_DRAWS = frozenset(["uniform_", "normal_", "bernoulli_", "random_", "exponential_", "rsample"])
_PIXEL_READERS = frozenset(["get_at", "get_at_mapped", "surfarray", "from_surface", "PixelArray", "get_view"])


class Calls(NamedTuple):
    """What the code of one graph may do."""

    draws: dict[str, str]
    """For each global generator that it draws from, the name of a function that does."""
    reads_surfaces: bool


_blanks: dict[types.CodeType, types.FunctionType] = {}
"""For the code of each function, one without its closure, so that no cache keeps a world's objects."""


def find_calls(classes: Iterable[type], functions: Iterable[types.FunctionType]) -> Calls:
    """The calls of a graph that holds instances of `classes`, and `functions`."""
    return _find_calls(frozenset(classes), frozenset(map(_blank, functions)))


def _blank(function: types.FunctionType) -> types.FunctionType:
    if (code := function.__code__) not in _blanks:
        cells = tuple(types.CellType() for _ in code.co_freevars)
        _blanks[code] = types.FunctionType(code, function.__globals__, closure=cells)
    return _blanks[code]


@lru_cache(maxsize=256)
def _find_calls(classes: frozenset[type], functions: frozenset[types.FunctionType]) -> Calls:
    draws, reads_surfaces = dict[str, str](), False
    for function, names, constants in _reachable(classes, functions):
        if package_of(function.__globals__.get("__name__")) not in _LIBRARIES:
            reads_surfaces |= not _PIXEL_READERS.isdisjoint(names)
            for generator in _generators_of(function, names, constants):
                draws[generator] = min(draws.get(generator, "~"), function.__qualname__)
    return Calls(draws, reads_surfaces)


def _reachable(
    classes: frozenset[type], functions: frozenset[types.FunctionType]
) -> Iterator[tuple[types.FunctionType, set[str], set[Any]]]:
    """Each function that may run after construction, with the names and the constants that it mentions."""
    known, names = set(classes), set(_ENTRIES)
    queue, done = set(functions), set[types.FunctionType]()
    while queue := (queue | {f for cls in known for f in _methods(cls, names)}) - done:
        done |= (batch := set(queue))
        for function in batch:
            codes = list(codes_in(function.__code__))
            own = {name for code in codes for name in code.co_names}
            constants = {each for code in codes for each in code.co_consts}
            yield function, own, constants
            # A step that draws itself in a window keeps no state there.
            names |= {name for name in own if not ("human" in constants and "render" in name)} - {"__init__"}
            for value in _mentioned(function):
                if isinstance(value, type):
                    known.add(value)
                    queue.update(_methods(value, {"__init__", "__post_init__"}))
                else:
                    queue.update(functions_in(value))


def _methods(cls: type, names: set[str]) -> Iterator[types.FunctionType]:
    for base in cls.__mro__:
        for name in () if is_standard(base.__module__) else names.intersection(vars(base)):
            yield from functions_in(vars(base)[name])


def _mentioned(function: types.FunctionType) -> Iterator[Any]:
    """The functions and classes that a function uses, unless they are of an installed library."""
    package = package_of(function.__globals__.get("__name__"))
    for value in () if package in _LIBRARIES else uses_of(function).values.values():
        if isinstance(value, type | types.FunctionType) and not is_standard(value.__module__):
            file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
            if package_of(value.__module__) == package or "-packages" not in file:
                yield value


def _generators_of(function: types.FunctionType, names: set[str], constants: set[Any]) -> Iterator[str]:
    """The global generators that the code of one function draws from."""
    keywords = {name for each in constants if type(each) is tuple for name in each}
    uses_torch = not _TENSOR_DRAWS.isdisjoint(names)
    for value in uses_of(function).values.values():
        if (
            isinstance(value, types.BuiltinFunctionType | types.MethodType)
            and value.__name__ not in _NO_DRAWS
        ):
            yield from (name for name, generator in GLOBAL_GENERATORS.items() if value.__self__ is generator)
            uses_torch |= value.__module__ == "torch" and value.__name__ in _TORCH_DRAWS
        elif isinstance(value, type) and value.__module__.startswith("torch.distributions"):
            uses_torch |= "sample" in names
    if uses_torch and "generator" not in keywords:
        yield "torch"
    if "rvs" in names and "random_state" not in keywords:  # SciPy's
        yield "np.random"


def generator_behind(obj: Any, kind: Kind) -> str | None:
    """The global generator that an object in a graph stands for, as in `self.rng = rng or np.random`."""
    if kind.cls is types.ModuleType:
        return {"numpy.random": "np.random", "random": "random"}.get(obj.__name__)
    is_dropout = kind.name.startswith("torch.nn.modules.dropout:")
    return "torch" if is_dropout and obj.training and obj.p else None
