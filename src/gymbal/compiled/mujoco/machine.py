"""What compiled code needs to call C: functions by name, addresses, and exceptions that cross threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from gymbal.compiled.codegen.world import BYTE_POINTER, WORD

ADDRESS = types.int64


def c_function(name: str, signature: Any, address: int | None = None) -> Any:
    """A C function for compiled code. It is linked by name, so that the code can be cached."""
    if address is not None:
        binding.add_symbol(name, address)
    return types.ExternalFunction(name, signature)


def always_compiled(function: Callable[..., Any]) -> Any:
    """`numba.njit(function)`, for a C function to call. It compiles even where NUMBA_DISABLE_JIT is set."""
    options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return CPUDispatcher(function, targetoptions=options)


@intrinsic
def record_at(_: Any, kind: Any, address: Any) -> Any:
    """The record of a `RecordType` at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], BYTE_POINTER)

    return kind.instance_type(kind, ADDRESS), generate


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    """A pointer to the int64 at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], WORD.as_pointer())

    return types.CPointer(types.int64)(ADDRESS), generate


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to the int64 at an address atomically, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], WORD.as_pointer()), args[1], "monotonic")

    return types.int64(ADDRESS, types.int64), generate


@intrinsic
def on_stack(_: Any, value: Any) -> Any:
    """The address of a copy of `value`, which lasts until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, args[0]), WORD)

    return ADDRESS(value), generate


@intrinsic
def call_kernel(_: Any, kind: Any, kernel: Any, begin: Any, end: Any, arguments: Any) -> Any:
    """Call the Numba function at `kernel` with `begin`, `end` and a tuple of type `kind` from `on_stack`.

    Returns its result, and then the code and the exception for `reraise`. The code is 0 if all went well.
    """
    kinds, outcome = (types.int64, types.int64, *kind.instance_type), types.UniTuple(types.int64, 3)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(args[1], convention.get_function_type(types.int64, kinds).as_pointer())
        packed = builder.load(
            builder.inttoptr(args[4], context.get_value_type(kind.instance_type).as_pointer())
        )
        values = [*args[2:4], *cgutils.unpack_tuple(builder, packed)]
        status, result = convention.call_function(builder, function, types.int64, kinds, values)
        code, exception = builder.sext(status.code, WORD), builder.ptrtoint(status.excinfoptr, WORD)
        return context.make_tuple(builder, outcome, [result, code, exception])

    return outcome(kind, ADDRESS, types.int64, types.int64, ADDRESS), generate


@intrinsic
def reraise(_: Any, code: Any, exception: Any) -> Any:
    """Raise the exception that `call_kernel` caught, perhaps on another thread."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convention = context.call_conv
        place = convention._get_excinfo_argument(builder.function)
        builder.store(builder.inttoptr(args[1], place.type.pointee), place)
        with builder.if_then(cgutils.true_bit):  # a block must end at its return
            builder.ret(builder.trunc(args[0], ir.IntType(32)))

    return types.none(types.int64, ADDRESS), generate
