"""MuJoCo's C library: its functions, the layout of its structs, and the loading of a model."""

from __future__ import annotations

import copy
import ctypes
import os
import re
import weakref
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError, import_extra

mujoco = import_extra("mujoco", "mujoco")
_FOLDER = Path(mujoco.__path__[0])
_PROBE = """<mujoco><worldbody><body><joint name="a"/><geom size="1"/><site/></body></worldbody>
<actuator><motor joint="a"/></actuator><sensor><jointpos joint="a"/></sensor></mujoco>"""


def unsupported(problem: str) -> UsageError:
    """The error for an installed MuJoCo that compiled simulators cannot use."""
    return UsageError(
        f"compiled simulators cannot use MuJoCo {mujoco.__version__}: {problem}. Install mujoco 4.2, or use "
        "Gymnasium's env of the task"
    )


try:
    from mujoco.batch import DATA_FIELDS, MODEL_FIELDS
    from mujoco.introspect import structs

    from gymbal.state.mujoco.layout import layout_of
except ImportError as error:
    raise unsupported(str(error)) from error

__all__ = ["DATA_FIELDS", "MODEL_FIELDS", "mujoco"]


def load_model(source: Any) -> Any:
    """A new `MjModel`, from an XML file or as a copy of one."""
    if isinstance(source, mujoco.MjModel):
        model = copy.copy(source)
    elif isinstance(source, str) and source.lstrip().startswith("<"):
        raise UsageError("a model's path is needed, not XML text: give mujoco.MjModel.from_xml_string(text)")
    elif isinstance(source, str | os.PathLike):
        try:
            model = mujoco.MjModel.from_xml_path(os.fspath(source))
        except ValueError as error:
            raise UsageError(f"MuJoCo cannot load {str(source)[:200]!r}: {error}") from None
    else:
        raise UsageError(f"model must be an XML file's path or a mujoco.MjModel, not {type(source).__name__}")
    for flag in ("sleep", "ipc"):
        if model.opt.enableflags & int(getattr(mujoco.mjtEnableBit, f"mjENBL_{flag.upper()}")):
            raise UsageError(
                f"the model enables the flag {flag!r}, whose bookkeeping is no part of MuJoCo's state, so "
                "worlds would share it: disable it"
            )
    return model


def copy_model(target: Any, source: Any) -> None:
    """Overwrite a copy of a model with the original. Its arrays stay where they are."""
    c_library().mj_copyModel(ctypes.c_void_p(target._address), ctypes.c_void_p(source._address))


def field_of(struct: Any, path: str) -> Array:
    """A writable view of a field of an `MjModel` or an `MjData`, such as "qpos" or "opt.timestep"."""
    value = reduce(getattr, path.split("."), struct)
    if isinstance(value, np.ndarray):
        return value
    whole = _view(struct, _layouts()[type(struct)])
    return reduce(lambda outer, name: outer[name], path.split("."), whole)


def check_layout(struct: Any, layout: np.dtype[Any]) -> None:
    """Refuse a layout by which a number or an array is not where MuJoCo's own bindings find it."""
    view = _view(struct, layout)
    for name in layout.names or ():
        value = getattr(struct, name, None)
        if isinstance(value, np.ndarray) and value.size and name in DATA_FIELDS | MODEL_FIELDS:
            fits = value.ctypes.data == (view[name].ctypes.data if layout[name].shape else view[name])
        else:
            fits = not isinstance(value, int | float) or view[name] == value
        if not fits:
            raise unsupported(f"{type(struct).__name__}.{name} is not where its headers say")


@cache
def constants() -> tuple[frozenset[str], frozenset[str]]:
    """The fields of a model that `mj_setConst` reads, and those that it writes."""
    header = (_FOLDER / "include" / "mujoco" / "mjxmacro.h").read_text(encoding="utf-8")
    uses = re.findall(r"X *\( *(\w+),[ 0,]*mjSC_(\w+)(.*)\)", header)
    scalars = re.search(r"#define MJSETCONST_SCALARS(.*\\\n)+.*", header)
    if not uses or not scalars:
        raise unsupported("its headers do not say what mj_setConst derives")
    read = [name for name, first, _ in uses if first != "OUT"]
    written = [name for name, first, later in uses if "OUT" in first + later]
    return frozenset(read), frozenset(written + re.findall(r"X *\( *(\w+)", scalars[0]))


@cache
def c_library() -> ctypes.CDLL:
    """The library that the package `mujoco` has loaded."""
    files = [*_FOLDER.glob("libmujoco.so*"), *_FOLDER.glob("libmujoco.*dylib"), *_FOLDER.glob("mujoco.dll")]
    if not files:
        raise unsupported(f"its library is not in {_FOLDER}")
    return ctypes.CDLL(str(files[0]))


def address_of(function: str) -> int:
    return ctypes.cast(getattr(c_library(), function), ctypes.c_void_p).value or 0


def model_numbers() -> frozenset[str]:
    """The fields of a model that are single numbers, such as its sizes."""
    layout = _layouts()[mujoco.MjModel]
    return frozenset(name for name in layout.names or () if layout[name].kind in "ib")


class NativeBatch:
    """An `mjBatch` with one empty simulation for each of its threads.

    Through `mjb_apply` it lends its threads, which wake far sooner than Python's, and it catches errors.
    """

    def __init__(self, threads: int) -> None:
        library, model = c_library(), mujoco.MjModel.from_xml_string('<mujoco><size memory="64K"/></mujoco>')
        library.mjb_makeBatch.restype, library.mjb_error.restype = ctypes.c_void_p, ctypes.c_char_p
        config, error = (ctypes.c_int * 64)(), ctypes.create_string_buffer(1000)
        library.mjb_defaultConfig(config)
        config[0] = threads
        self.address = library.mjb_makeBatch(
            ctypes.c_void_p(model._address), threads, config, error, len(error)
        )
        if not self.address or library.mjb_nthread(ctypes.c_void_p(self.address)) != threads:
            raise unsupported(f"it cannot make a batch of {threads} threads ({error.value.decode()})")
        self.process = os.getpid()
        weakref.finalize(self, _delete_batch, self.address, self.process).atexit = False

    def error(self) -> str:
        """The message of the error that ended the first thread's latest call."""
        return str(c_library().mjb_error(ctypes.c_void_p(self.address), 0).decode(errors="replace")).strip()


def _delete_batch(address: int, process: int) -> None:
    if process == os.getpid():  # a forked child would wait for threads that it does not have
        c_library().mjb_deleteBatch(ctypes.c_void_p(address))


def _view(struct: Any, layout: np.dtype[Any]) -> Array:
    memory = (ctypes.c_char * layout.itemsize).from_address(struct._address)
    return np.frombuffer(memoryview(memory), layout).reshape(())


@cache
def _layouts() -> dict[type, np.dtype[Any]]:
    model = mujoco.MjModel.from_xml_string(_PROBE)
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data)
    layouts = {}
    for struct, name in ((model, "mjModel"), (data, "mjData")):
        try:
            layouts[type(struct)] = layout = layout_of(structs.STRUCTS[name])
        except KeyError as error:
            raise unsupported(f"{name} holds the unknown type {error}") from None
        check_layout(struct, layout)
    return layouts
