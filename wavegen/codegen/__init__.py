"""Machine ops to MLIR, one to one, and from there through IREE to a binary.

IREE's compiler is imported on first use, so a process that finds all its kernels in the cache never loads it.
"""

from __future__ import annotations

from wavegen.forking import delaying_forks
from wavegen.ir import Program
from wavegen.targets import Target

from .binary import Binary, LauncherName

__all__ = ["Binary", "LauncherName", "build", "emit_mlir"]


@delaying_forks()
def emit_mlir(program: Program, target: Target, launcher: LauncherName, locations: bool = False) -> str:
    """The module that `build` compiles. With `locations`, each op carries its line of the user's Python."""
    from .toolchain import emitted

    with emitted(program, target, launcher, locations) as emitter:
        return emitter.module.operation.get_asm(enable_debug_info=locations, use_local_scope=locations)


@delaying_forks()
def build(
    program: Program, target: Target, launcher: LauncherName, locations: bool = False, with_asm: bool = True
) -> Binary:
    """With `locations`, the assembly has `.loc` directives. Without `with_asm`, it is left empty."""
    from .toolchain import compile_program

    return compile_program(program, target, launcher, locations, with_asm)
