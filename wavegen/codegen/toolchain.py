"""Drives IREE: the kernel goes to the LLVM dialect here, and from there to a binary in `iree-compile`."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from iree.compiler import ir
from iree.compiler.passmanager import PassManager
from iree.compiler.tools.binaries import find_tool

from wavegen.ir import CompilerError, Error, Program
from wavegen.targets import Target

from .binary import Binary, LauncherName
from .cpu import CpuEmitter
from .cuda import CudaEmitter
from .emitter import Emitter
from .rocm import RocmEmitter

_EMITTERS: dict[str, type[Emitter]] = {"cpu": CpuEmitter, "cuda": CudaEmitter, "rocm": RocmEmitter}
_DIALECTS = ["amdgpu", "arith", "gpu", "llvm", "math", "memref", "nvvm", "scf", "vector"]
_FLAGS = [
    "--compile-from=executable-targets",
    "--iree-input-type=none",
    "--iree-hal-link-executables=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--verify=false",
    "--mlir-disable-threading",
]


def _cause(diagnostics: str) -> str:
    """The first complaint among the compiler's diagnostics, without its position or the IR that follows."""
    found = re.search(r"(?:error|ERROR): (?:unknown: |\S+:\d+:\d+: )?(.+)", diagnostics)
    return (found[1] if found else diagnostics.strip().partition("\n")[0])[:300]


def _run_passes(emitter: Emitter, passes: str) -> None:
    pipeline = f"builtin.module(hal.executable(hal.executable.variant(builtin.module({passes}))))"
    manager = PassManager.parse(pipeline)
    manager.enable_verifier(False)
    manager.run(emitter.module.operation)


@contextmanager
def emitted(program: Program, target: Target, launcher: LauncherName, locations: bool) -> Iterator[Emitter]:
    """The program's verified module, in a context of its own, so that threads may compile side by side."""
    if launcher not in (("driver", "iree") if target.backend == "cuda" else ("iree",)):
        raise Error(f"the target {target.name} has no launcher {launcher!r}")
    context = ir.Context(load_on_create_dialects=_DIALECTS)
    context.enable_multithreading(False)
    try:
        with context, ir.Location.unknown():
            emitter = _EMITTERS[target.backend](program, target, launcher, locations)
            emitter.module.operation.verify()
            _run_passes(emitter, "cse")  # merges constants and shuffles, and drops vectors that were only split again
            yield emitter
    except ir.MLIRError as error:
        raise CompilerError(f"MLIR refused the kernel for {target.name}: {_cause(str(error))}") from None


def compile_program(program: Program, target: Target, launcher: LauncherName) -> Binary:
    with emitted(program, target, launcher, locations=False) as emitter:
        _run_passes(emitter, f"convert-scf-to-cf,{emitter.conversion},reconcile-unrealized-casts")
        emitter.finish_conversion()
        source = emitter.module.operation.get_asm(assume_verified=True)
    with tempfile.TemporaryDirectory(prefix="wavegen-") as folder:
        dumped = "binaries" if target.backend == "cuda" else "intermediates"
        flags = [*_FLAGS, f"--iree-hal-dump-executable-{dumped}-to={folder}"]
        if launcher == "driver":
            flags.append("--compile-to=hal")
        output = _iree_compile(source, flags, target)
        assembly = next(Path(folder).glob(f"*{emitter.assembly_suffix}")).read_text()
    return Binary(emitter.own_assembly(assembly), output if launcher == "iree" else b"")


def _iree_compile(source: str, flags: list[str], target: Target) -> bytes:
    """In a process of its own, since LLVM aborts on what it cannot compile, and its flags are global."""
    try:
        done = subprocess.run([find_tool("iree-compile"), "-", *flags], input=source.encode(), capture_output=True)
    except (OSError, ValueError) as error:
        raise CompilerError(f"iree-compile could not be started: {_cause(str(error))}") from None
    if done.returncode or b"error: " in done.stderr:  # after some errors, LLVM goes on to a useless binary
        cause = _cause(done.stderr.decode(errors="replace")) or f"exit status {done.returncode}"
        raise CompilerError(f"IREE could not compile the kernel for {target.name}: {cause}")
    return done.stdout
