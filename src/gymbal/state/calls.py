"""What the code behind `step` and `reset` may call: a global generator, or a reader of pygame's surfaces.

The code is followed by the names that it mentions, so no step pays for this, and a rare draw is found too.
"""

from __future__ import annotations

import dis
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
_SURFACE_READERS = frozenset(
    [
        *("get_at", "get_at_mapped", "get_view", "get_buffer", "get_bounding_rect", "_pixels_address"),
        *("get_size", "get_width", "get_height", "get_rect", "get_frect", "get_alpha", "get_colorkey"),
        *("get_palette", "get_palette_at", "from_surface", "from_threshold", "collide_mask", "PixelArray"),
        *("surfarray", "pixelcopy", "average_color", "tobytes", "tostring"),
    ]
)
"""The names by which pygame tells something of a surface."""
_READING_MODULES = frozenset(["pygame.mask", "pygame.pixelarray", "pygame.pixelcopy", "pygame.surfarray"])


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
            reads_surfaces |= _reads_surfaces(function, names)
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
            calls = (
                {name for code in codes for name in _names_but_windows(code)} if "human" in constants else own
            )
            names |= calls - {"__init__"}
            for value in _mentioned(function):
                if isinstance(value, type):
                    known.add(value)
                    queue.update(_methods(value, {"__init__", "__post_init__"}))
                else:
                    queue.update(functions_in(value))


def _names_but_windows(code: types.CodeType) -> Iterator[str]:
    """The names in `code`, but for the rendering under `if mode == "human"`, which only fills a window."""
    is_test, window_end = False, 0
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname and not (each.offset < window_end and "render" in each.argval):
            yield each.argval
        if each.opname == "COMPARE_OP":
            is_test = is_test and each.argval == "=="
        elif each.opname.startswith("POP_JUMP"):
            if is_test and each.opname.endswith("IF_FALSE"):
                window_end = max(window_end, each.argval)
            is_test = False
        elif each.opname == "LOAD_CONST":
            is_test = each.argval == "human"


def _reads_surfaces(function: types.FunctionType, names: set[str]) -> bool:
    for value in uses_of(function).values.values():  # which may have been imported under other names
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_code and (value.__module__ in _READING_MODULES or value.__name__ in _SURFACE_READERS):
            return True
    return {"transform", "threshold"} <= names or not _SURFACE_READERS.isdisjoint(names)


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
