"""The memory layout of MuJoCo's C structs, from the declarations that its package holds."""

from __future__ import annotations

from typing import Any

import numpy as np

_C_TYPES = {"mjtNum": "f8", "float": "f4", "int": "i4", "mjtSize": "i8", "uint64_t": "u8"}
_C_TYPES |= {"mjtBool": "?", "mjtByte": "u1", "size_t": "P", "uintptr_t": "P"}


def layout_of(declared: Any) -> np.dtype[Any]:
    """The dtype of a C type, given by its name or as `mujoco.introspect` declares it.

    It raises ImportError if this MuJoCo has no declarations, and KeyError for an unknown type.
    """
    from mujoco.introspect import ast_nodes, structs

    if isinstance(declared, str):
        return np.dtype(_C_TYPES[declared]) if declared in _C_TYPES else layout_of(structs.STRUCTS[declared])
    if isinstance(declared, ast_nodes.PointerType):
        return np.dtype("P")
    if isinstance(declared, ast_nodes.ArrayType):
        return np.dtype((layout_of(declared.inner_type), declared.extents))
    if isinstance(declared, ast_nodes.ValueType):
        return layout_of(declared.name)
    return np.dtype([(field.name, layout_of(field.type)) for field in declared.fields], align=True)
