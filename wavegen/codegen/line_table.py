"""Debug information that makes LLVM put `.loc` directives into the assembly."""

from __future__ import annotations

from iree.compiler import ir

from .emitter import Emitter

_FILE = '#llvm.di_file<"kernel" in "">'


def text_with_line_table(emitter: Emitter) -> str:
    """The converted module. Only the numbers of its ops' lines reach the assembly, and not their files."""
    # For PTX, a full line table would mark the target as `debug`.
    kind = "DebugDirectivesOnly" if emitter.target.backend == "cuda" else "LineTablesOnly"
    subprogram = f"""#llvm.di_subprogram<
        id = distinct[0]<>, scope = {_FILE}, name = "kernel", file = {_FILE}, type = #llvm.di_subroutine_type<>,
        subprogramFlags = "Definition|Optimized", compileUnit = #llvm.di_compile_unit<
            id = distinct[1]<>, sourceLanguage = DW_LANG_C, file = {_FILE}, isOptimized = true, emissionKind = {kind}
        >>"""
    for op in emitter.kernel_module.regions[0].blocks[0]:
        if op.operation.name == "llvm.func" and op.attributes["sym_name"].value == emitter.name:
            op.operation.location = ir.Location.fused([ir.Location.unknown()], ir.Attribute.parse(subprogram))
    text = emitter.module.operation.get_asm(assume_verified=True, enable_debug_info=True)
    return text.replace("debug_symbols = false", "debug_symbols = true")
