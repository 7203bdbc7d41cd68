"""A Numba compiler whose code raises where Python would, and Numba's own would go on with a wrong number.

LLVM drops each check that it can prove, such as that of a division by a constant.
"""

from __future__ import annotations

import math
import operator
import os
import random
from contextvars import ContextVar
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import analysis, ir, typed_passes, untyped_passes
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import LoweringError, NumbaError, UnsupportedBytecodeError
from numba.core.imputils import force_error_model
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.rewrites import Rewrite, register_rewrite

from gymbal.compiled.codegen.arrays import ArrayLower
from gymbal.compiled.codegen.linking import DeferredLowering, LinkingCompiler
from gymbal.compiled.codegen.messages import locate_errors, suspect_line
from gymbal.compiled.codegen.operands import ConvertOperands
from gymbal.compiled.codegen.world import RecordType, cannot_replace, is_number
from gymbal.core.errors import UsageError

GLOBAL_DRAW = (
    "a compiled simulator cannot use np.random or random, which no seed reaches: draw from "
    "the world's own generator, with world.uniform, integers, standard_normal or shuffle"
)
_TO_INTEGER = (int, round, math.floor, math.ceil, math.trunc)
_SHIFTS = (operator.lshift, operator.ilshift, operator.rshift, operator.irshift)
_IS_CHECKING = ContextVar("is_checking", default=False)


class CheckingCompiler(LinkingCompiler):
    """Numba's compiler with the passes below. What a function calls inherits its bounds checks."""

    def compile_extra(self, function: Any) -> Any:
        # Only this switch reaches an `@overload` or a jitclass. Numba compiles under a lock.
        before, token = numba.config.BOUNDSCHECK, _IS_CHECKING.set(True)
        if "NUMBA_BOUNDSCHECK" not in os.environ:
            numba.config.BOUNDSCHECK = self.state.flags.boundscheck
        try:
            return super().compile_extra(function)
        except UsageError:
            raise
        except Exception as error:  # some of these name no place
            place = f"{function.__code__.co_filename} ({suspect_line(function)})"
            text = f"{error}\nDuring: the function at {place}"
            if not isinstance(error, NumbaError | UnsupportedBytecodeError):
                raise NumbaError(text) from error
            error.args = (text,)
            raise
        finally:
            numba.config.BOUNDSCHECK = before
            _IS_CHECKING.reset(token)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.add_pass_after(_CheckUnboundLocals, untyped_passes.IRProcessing)
        pipeline.finalize()
        return [pipeline]

    def replaced_passes(self) -> dict[type, type]:
        return {
            typed_passes.NopythonTypeInference: ConvertOperands,
            typed_passes.NativeLowering: _CheckedLowering,
        }


@register_rewrite("after-inference")
class _CheckStores(Rewrite):
    """Refuses an array for an attribute that holds a number, and a new value for a world's array.

    Numba would store the array's first number. And a world's array cannot be replaced, only written into.
    """

    def match(self, function: Any, block: Any, kinds: Any, signatures: Any) -> bool:
        if _IS_CHECKING.get():
            for store in block.find_insts(ir.SetAttr):
                (owner, held), given = signatures[store].args, kinds[store.value.name]
                place = f"in {store.loc.filename}, line {store.loc.line}"
                if is_number(held) and not (is_number(given) or given is types.none):
                    problem = f"the attribute {store.attr!r} holds one number, not {given}"
                    raise UsageError(f"{problem}, {place}")
                if (
                    isinstance(owner, RecordType)
                    and not is_number(held)
                    and not _is_in_place(function, store)
                ):
                    raise UsageError(f"{cannot_replace(f'{owner.title}.{store.attr}')}, {place}")
        return False


def _is_in_place(function: Any, store: Any) -> bool:
    """Whether a store is the last part of a statement such as `world.position += speed`."""
    value = guard(get_definition, function, store.value)
    left = guard(get_definition, function, value.lhs) if getattr(value, "op", "") == "inplace_binop" else None
    return getattr(left, "op", "") == "getattr" and getattr(left, "attr", "") == store.attr


class _Lower(ArrayLower):
    """The translation of typed code to LLVM, with checks before some operations."""

    def init(self) -> None:
        super().init()
        locate_errors(self)

    def lower_inst(self, statement: Any) -> None:
        self.loc = statement.loc
        owner = self.typeof(statement.target.name) if isinstance(statement, ir.SetAttr) else None
        if isinstance(owner, RecordType):  # Numba would cast the value before the record could check it
            record, value = self.loadvar(statement.target.name), self.loadvar(statement.value.name)
            owner.store(
                self.context, self.builder, record, statement.attr, value, self.typeof(statement.value.name)
            )
            return
        try:
            super().lower_inst(statement)
        except (NumbaError, UsageError):
            raise
        except Exception as error:
            raise LoweringError(f"{type(error).__name__}: {error}\nat {self.loc}", self.loc) from error

    def lower_expr(self, result: Any, expression: Any) -> Any:
        if expression.op == "unary" and expression.fn is operator.invert:
            self._refuse_flags([expression.value], "~ of a bool is -1 or -2 in Python: write `not`")
        return super().lower_expr(result, expression)

    def lower_binop(self, result: Any, expression: Any, op: Any) -> Any:
        operands = expression.lhs, expression.rhs
        are_integers = all(isinstance(self.typeof(x.name), types.Integer | types.Boolean) for x in operands)
        if op in (operator.pow, operator.ipow) and are_integers:
            self._call(_check_power, *operands)
        if op in (operator.add, operator.iadd):
            self._refuse_flags(operands, "the sum of two bools is a bool in NumPy: write int(a) + int(b)")
        if op in (operator.sub, operator.isub) and result == types.uint64:
            left, right = (self._cast_var(each, types.uint64) for each in operands)
            problem = "a difference of uint64 numbers is negative: write int(a) - int(b)"
            self._require(self.builder.icmp_unsigned(">=", left, right), OverflowError, problem)
        if op in _SHIFTS and are_integers:
            self._call(_check_shift, expression.rhs)
        if op in (operator.truediv, operator.itruediv) and not are_integers and self._divides_as_numpy():
            # A check would cost nearly every simulator its vector instructions.
            with force_error_model(self.context, "numpy"):
                return super().lower_binop(result, expression, op)
        return super().lower_binop(result, expression, op)

    def lower_call(self, result: Any, expression: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        kind = self.typeof(expression.func.name)
        function = getattr(kind, "typing_key", None)
        if isinstance(getattr(function, "__self__", None), np.random.RandomState | random.Random):
            raise UsageError(f"{GLOBAL_DRAW}, in {self._place}")
        if expression.args and isinstance(signature.return_type, types.Integer):
            is_cast = function in _TO_INTEGER or isinstance(kind, types.NumberClass)
            if is_cast and isinstance(signature.args[0], types.Float):
                self._call(_check_cast, expression.args[0])
            elif function is pow and len(expression.args) == 2:
                self._call(_check_power, *expression.args)
        return super().lower_call(result, expression)

    def lower_getitem(self, result: Any, expression: Any, value: Any, index: Any, signature: Any) -> Any:
        if isinstance(self.typeof(value.name), types.NumpyFlatType):
            self._call(_check_flat_index, value, index)
        return super().lower_getitem(result, expression, value, index, signature)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> Any:
        if isinstance(self.typeof(target.name), types.NumpyFlatType):
            self._call(_check_flat_index, target, index)
        return super().lower_setitem(target, index, value, signature)

    @property
    def _place(self) -> str:
        return f"{self.loc.filename}, line {self.loc.line}"

    def _refuse_flags(self, operands: Any, problem: str) -> None:
        """Refuse what Python's bools and NumPy's do differently, unless the simulator has no arrays."""
        are_flags = all(isinstance(self.typeof(each.name), types.Boolean) for each in operands)
        if are_flags and not getattr(self.func_ir.func_id.func, "is_scalar", True):
            raise UsageError(f"{problem}, in {self._place}")

    def _divides_as_numpy(self) -> bool:
        """False if the user asked for Python's rule with `@njit(error_model="python")`."""
        return getattr(self.func_ir.func_id.func, "error_model", "numpy") == "numpy"

    def _call(self, check: Any, *operands: Any) -> None:
        signature = types.none(*(types.unliteral(self.typeof(x.name)) for x in operands))
        values = [self._cast_var(x, kind) for x, kind in zip(operands, signature.args, strict=True)]
        self.context.compile_internal(self.builder, check, signature, values)


@register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(DeferredLowering):
    """The pass that runs `_Lower`."""

    _name = "gymbal_lowering"
    lowering_class = _Lower


@register_pass(mutates_CFG=False, analysis_only=False)
class _CheckUnboundLocals(FunctionPass):
    """Gives a flag to each variable that may be read before it is set. Numba would read it as 0."""

    _name = "gymbal_unbound_locals"

    def __init__(self) -> None:  # Numba declares it abstract
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        risky = [name for name in state.func_id.code.co_varnames if _may_be_unbound(name, blocks)]
        for name in risky:
            _track(name, blocks)
        state.func_ir._definitions = build_definitions(blocks)
        return bool(risky)


def _may_be_unbound(name: str, blocks: dict[int, Any]) -> bool:
    """Whether some path from the function's start reads the variable without having set it."""
    reads, writes = analysis.compute_use_defs(blocks)
    reached = [min(blocks)]
    for label in reached:
        if name not in writes[label]:
            reached += [each for each in blocks[label].terminator.get_targets() if each not in reached]
    return any(name in reads[label] for label in reached)


def _track(name: str, blocks: dict[int, Any]) -> None:
    """Set a flag after each write of the variable, and check it before each read."""
    entry = blocks[min(blocks)]
    flag = entry.scope.redefine("is_bound", entry.loc)

    def assign(value: Any) -> Any:
        return ir.Assign(value, entry.scope.make_temp(value.loc), value.loc)

    for block in blocks.values():
        statements, block.body = block.body, []
        for statement in statements:
            at, is_write = statement.loc, isinstance(statement, ir.Assign) and statement.target.name == name
            if [variable.name for variable in statement.list_vars()].count(name) > is_write:
                check = assign(ir.Global("_check_bound", _check_bound, at))
                message = assign(ir.Const(f"the variable {name!r} is read before it is set", at))
                call = ir.Expr.call(check.target, [flag, message.target], (), at)
                block.body += [check, message, assign(call)]
            block.append(statement)
            if is_write:
                block.append(ir.Assign(ir.Const(True, at), flag, at))
    entry.prepend(ir.Assign(ir.Const(False, entry.loc), flag, entry.loc))


@numba.extending.register_jitable
def _check_bound(is_bound: bool, message: str) -> None:
    if not is_bound:
        raise UnboundLocalError(message)


def _check_power(base: int, exponent: int) -> None:
    if exponent < 0 and abs(base) > 1:
        raise ValueError("an integer cannot be raised to a negative power: make it a float")


def _check_shift(count: int) -> None:
    if count < 0:
        raise ValueError("negative shift count")


def _check_flat_index(flat: Any, index: int) -> None:
    if not 0 <= index < len(flat):
        raise IndexError("an index into .flat must lie from 0 to below the array's size")


def _check_cast(value: float) -> None:
    if value != value:
        raise ValueError("cannot convert float NaN to integer")
    if not -(2.0**63) <= value < 2.0**63:
        raise OverflowError("cannot convert a float beyond 2**63 to integer")
