"""`Kind`: how the instances of a class are saved, worked out once for each class."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import logging
import struct
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gymbal.state import generators, iterators, values
from gymbal.state.native import LEFT_OUT, Native, find_native

ATOMS = frozenset([type(None), bool, int, float, str])


class Form(enum.IntEnum):
    """The ways in which an instance is taken apart."""

    OBJECT = enum.auto()
    LIST = enum.auto()
    DICT = enum.auto()
    SET = enum.auto()
    ARRAY = enum.auto()
    NATIVE = enum.auto()
    CUSTOM = enum.auto()  # has gymbal_get_state
    FUNCTION = enum.auto()
    CODE = enum.auto()  # a class, a module or a compiled function, which is saved by its name
    LEFT_OUT = enum.auto()
    OPAQUE = enum.auto()  # has state in C


CONTAINERS = frozenset([Form.LIST, Form.DICT, Form.SET])
WITHOUT_PARTS = frozenset([Form.CODE, Form.LEFT_OUT, Form.OPAQUE])
"""The forms that no walk enters."""

_FORMS: dict[type, Form] = {
    **dict.fromkeys([object, types.SimpleNamespace, types.CellType], Form.OBJECT),
    **dict.fromkeys([list, deque], Form.LIST),
    **dict.fromkeys([dict, OrderedDict, defaultdict], Form.DICT),
    set: Form.SET,
    np.ndarray: Form.ARRAY,
    types.FunctionType: Form.FUNCTION,
}
_BUILTIN_SLOTS: dict[type, tuple[str, ...]] = {
    types.CellType: ("cell_contents",),
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    defaultdict: ("default_factory",),
}
_NATIVES = {**values.NATIVES, **generators.NATIVES, **iterators.NATIVES}

_BUILTIN_NAMES: dict[type, str] = {cls: cls.__name__ for cls in (*_FORMS, *_NATIVES, *values.PLAIN_CLASSES)}
_BUILTIN_NAMES[np.bool_] = "bool_"  # NumPy 2 gives it the name of Python's
BUILTIN = {name: cls for cls, name in _BUILTIN_NAMES.items()}
"""The classes that any snapshot may name. Their names have no module, since Python and NumPy move them."""

_NO_STATE = frozenset(["OpenGL", "glfw", "matplotlib", "pyglet", "tkinter", "tqdm", "typing"])
"""The packages whose objects only show or describe something."""

_HEAP_TYPE, _IMMUTABLE_TYPE, _POINTER = 1 << 9, 1 << 8, struct.calcsize("P")


@dataclasses.dataclass(frozen=True, slots=True)
class Kind:
    """What saving and restoring need to know of a class."""

    cls: type
    name: str
    form: Form
    base: Any
    """Its first base that is written in C, whose methods are used in place of any that override them."""
    native: Native
    slots: Mapping[str, Any]
    has_dict: bool = False
    is_simulator: bool = False
    is_resource: bool = False
    """Whether a restore writes into an instance whoever else holds it, since no copy could stand for it."""
    is_mutable: bool = False
    """Whether a restore could change an instance, and could make a copy of it instead."""
    is_frozen: bool = False
    """Whether its instances must never be written into, since their hash depends on their attributes."""

    @property
    def draws(self) -> bool:
        """Whether an instance holds a random generator."""
        return type(self.native).reseed is not Native.reseed

    def attributes(self, obj: Any, skip: Collection[str] = ()) -> dict[str, Any]:
        """The attributes that are saved, read without running any code of the class."""
        own = vars_of(obj) if self.has_dict else {}
        if own and self.form is Form.NATIVE:
            found = {name: own[name] for name in self.native.attributes(obj) if name in own}
        else:
            found = {} if own is obj else own.copy()
        for name, slot in self.slots.items():
            try:
                found[name] = slot.__get__(obj)
            except (AttributeError, ValueError):  # an empty slot or cell
                continue
        for name in skip:
            found.pop(name, None)
        return found

    def parts(self, obj: Any) -> Sequence[Any]:
        """A container's entries, or the objects that any other is made from."""
        form = self.form
        if form is Form.DICT:
            return [*self.base.keys(obj), *self.base.values(obj)]
        if form is Form.LIST or form is Form.SET:
            return [*self.base.__iter__(obj)]
        if form is Form.NATIVE:
            return self.native.parts(obj)
        if form is Form.FUNCTION:
            return obj.__closure__ or ()
        return [*np.asarray(obj).flat] if form is Form.ARRAY and obj.dtype == object else ()


def vars_of(obj: Any) -> dict[str, Any]:
    own: dict[str, Any] = object.__getattribute__(obj, "__dict__")  # a proxy must not be asked
    return own


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_standard(module: object) -> bool:
    """Whether the module of this name is part of Python's own library."""
    return package_of(module) in sys.stdlib_module_names


def qualified(module: object, name: str) -> str:
    """`module:name`, which is the same for the main script in a worker."""
    return f"{'__main__' if module == '__mp_main__' else module}:{name}"


def kind_for(obj: Any) -> Kind:
    """The Kind of an object. A builtin such as `items.append` counts as a bound method."""
    cls = type(obj)
    if cls is types.BuiltinMethodType or cls is types.MethodWrapperType:
        cls = types.MethodType if hasattr(type(obj.__self__), obj.__name__) else cls
    return kind_of(cls)


def _describe(cls: Any) -> Kind:
    if not all(hasattr(each, "__module__") for each in cls.__mro__):  # SWIG's pointers
        return Kind(cls, cls.__name__, Form.OPAQUE, cls, LEFT_OUT, {})
    base = next(each for each in cls.__mro__ if not _is_python(each))
    builtin = next((_NATIVES[each] for each in cls.__mro__ if each in _NATIVES), None)
    native = values.MEMBERS if issubclass(cls, enum.Enum) else find_native(cls) or builtin
    form = _form_of(cls, base, native)
    slots = {name: vars(base)[name] for name in _BUILTIN_SLOTS.get(base, ())}
    if form is not Form.NATIVE:
        for each in filter(_is_python, cls.__mro__):
            slots |= {k: v for k, v in vars(each).items() if isinstance(v, types.MemberDescriptorType)}
    is_simulator = hasattr(cls, "step") and hasattr(cls, "reset")
    closes = hasattr(cls, "__del__")  # the original would close what its copy holds too
    cannot_make = (native.is_resource or type(native).make is Native.make) if native else closes
    is_resource = is_simulator or cannot_make or form is Form.CUSTOM
    has_own_hash = cls.__hash__ not in (None, object.__hash__)
    return Kind(
        cls=cls,
        name=_BUILTIN_NAMES.get(cls) or qualified(cls.__module__, cls.__qualname__),
        form=form,
        base=base,
        native=native or LEFT_OUT,
        slots=slots,
        has_dict=cls.__dictoffset__ != 0,
        is_simulator=is_simulator,
        is_resource=is_resource,
        is_mutable=not (is_resource or form in WITHOUT_PARTS or (native and native.is_immutable)),
        is_frozen=has_own_hash and not is_simulator and (form is Form.OBJECT or form in CONTAINERS),
    )


kind_of: Callable[[Any], Kind] = lru_cache(maxsize=2048)(_describe)


def _form_of(cls: type, base: type, native: Native | None) -> Form:
    if hasattr(cls, "gymbal_get_state") or hasattr(cls, "gymbal_set_state"):
        return Form.CUSTOM
    if native is not None:
        return Form.LEFT_OUT if native is LEFT_OUT else Form.NATIVE
    if package_of(cls.__module__) in _NO_STATE or issubclass(cls, logging.Logger | logging.LoggerAdapter):
        return Form.LEFT_OUT
    if _has_handle(cls):
        return Form.OPAQUE
    if base in _FORMS:
        return _FORMS[base]
    is_code = issubclass(cls, types.ModuleType) or any("__call__" in vars(each) for each in base.__mro__)
    return Form.CODE if is_code else Form.OPAQUE


def _has_handle(cls: type) -> bool:
    """Whether a class looks plain, but stands for something outside Python, as a library or a pipe does."""
    closes = any("__del__" in vars(base) and is_standard(base.__module__) for base in cls.__mro__)
    is_pointer = hasattr(cls, "thisown") or cls.__module__ == "_cffi_backend"  # SWIG's and cffi's
    return closes or is_pointer or issubclass(cls, ctypes.CDLL)


def _is_python(cls: type) -> bool:
    """Whether a class adds nothing to its bases but a `__dict__` and slots."""
    own = vars(cls)
    if cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return False
    if isinstance(own.get("__new__"), types.BuiltinFunctionType) and own["__new__"].__self__ is cls:
        return False
    slots = sum(isinstance(value, types.MemberDescriptorType) for value in own.values())
    return cls.__basicsize__ <= max(base.__basicsize__ for base in cls.__bases__) + _POINTER * (slots + 2)
