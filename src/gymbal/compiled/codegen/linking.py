"""Quicker compilation: a function that only compiled code calls gets no machine code of its own.

Numba makes machine code of each function, and then again inside each of its callers. Sparing that saves a
tenth of the time. It rests on private parts of Numba, so it is done only with the version that is tested.
"""

from __future__ import annotations

from typing import Any

import numba
from numba.core import codegen, compiler, typed_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import register_pass

_CAN_DEFER = numba.version_info.short == (0, 68)


class LinkingCompiler(compiler.Compiler):
    """Numba's compiler, with `DeferredLowering`."""

    def compile_extra(self, function: Any) -> Any:
        result = super().compile_extra(function)
        if isinstance(result.library, _DeferredLibrary):
            result.library.result = result
        if _CAN_DEFER and not getattr(result.library, "is_deferred", False):
            _set_environments(result)
        return result

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        swaps = self.replaced_passes()
        pipeline.passes = [(swaps.get(each, each), title) for each, title in pipeline.passes]
        pipeline.finalize()
        return [pipeline]

    def replaced_passes(self) -> dict[type, type]:
        return {typed_passes.NativeLowering: DeferredLowering}


@register_pass(mutates_CFG=True, analysis_only=False)
class DeferredLowering(typed_passes.NativeLowering):
    """The translation to LLVM, which goes no further for a function that Python cannot call."""

    _name = "gymbal_deferred_lowering"

    def run_pass(self, state: Any) -> bool:
        flags = state.flags
        if not (_CAN_DEFER and flags.no_cpython_wrapper and state.library is None):
            return bool(super().run_pass(state))
        state.library = library = _DeferredLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        flags.no_compile = True
        super().run_pass(state)
        library.finalize()
        entry = [library].copy  # Numba finds a library by its entry point, which must be a built-in callable
        state.targetctx.insert_user_function(entry, state.cr.fndesc, [library])
        state["cr"] = state.cr._replace(cfunc=entry)
        return True


class _DeferredLibrary(codegen.JITCodeLibrary):
    """LLVM code that is only linked into that of its callers."""

    is_deferred = True
    result: Any

    def get_pointer_to_function(self, name: str) -> Any:
        """The address of a function that is passed as a value, which needs machine code after all."""
        with global_compiler_lock:
            if self.is_deferred:
                self.is_deferred = False
                super()._finalize_final_module()
                _set_environments(self.result)
        return super().get_pointer_to_function(name)

    def _optimize_final_module(self) -> None:
        # Functions that call each other find each other by the address of their machine code.
        names = [each.name for each in self._final_module.global_variables]
        if any(name.startswith(codegen.RuntimeLinker.PREFIX) for name in names):
            self.is_deferred = False
            super()._optimize_final_module()
        else:  # the second of Numba's two rounds. With neither, kernels ran up to a third slower
            passes, builder = self._codegen._module_pass_manager()
            passes.run(self._final_module, builder)

    def _finalize_final_module(self) -> None:
        if self.is_deferred:
            self._finalized = True
        else:
            super()._finalize_final_module()


def _set_environments(result: Any) -> None:
    """Give each function in some machine code its link to Python, which `print` needs."""
    for environment in result._find_referenced_environments():
        result.library.codegen.set_env(environment.env_name, environment)
