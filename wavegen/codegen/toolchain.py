"""Drives IREE: the kernel goes to the LLVM dialect here, and from there to a binary in `iree-compile`."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.passmanager import PassManager
from iree.compiler.tools.binaries import find_tool

from wavegen.forking import delaying_forks
from wavegen.ir import CompilerError, Error, Program
from wavegen.targets import Target

from .binary import Binary, LauncherName
from .cpu import CpuEmitter
from .cuda import CudaEmitter
from .emitter import Emitter
from .line_table import text_with_line_table
from .rocm import RocmEmitter
from .scratch import scratch_folder

_EMITTERS: dict[str, type[Emitter]] = {"cpu": CpuEmitter, "cuda": CudaEmitter, "rocm": RocmEmitter}
_LAUNCHERS = {"cpu": ("iree", "saved"), "cuda": ("driver", "iree", "saved"), "rocm": ("iree",)}
_DIALECTS = ["amdgpu", "arith", "gpu", "hal", "llvm", "math", "memref", "nvvm", "scf", "util", "vector"]
_FLAGS = [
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
def mlir_context(target: Target, *more_dialects: str) -> Iterator[None]:
    """One for each module, so that threads may compile side by side."""
    context = ir.Context(load_on_create_dialects=[*_DIALECTS, *more_dialects])
    context.enable_multithreading(False)
    try:
        with delaying_forks(), context, ir.Location.unknown():
            yield
    except ir.MLIRError as error:
        raise CompilerError(f"MLIR refused the kernel for {target.name}: {_cause(str(error))}") from None


@contextmanager
def emitted(program: Program, target: Target, launcher: LauncherName, locations: bool) -> Iterator[Emitter]:
    """The program's verified module."""
    if launcher not in _LAUNCHERS[target.backend]:
        raise Error(f"the target {target.name} has no launcher {launcher!r}")
    with mlir_context(target):
        emitter = _EMITTERS[target.backend](program, target, launcher, locations)
        emitter.module.operation.verify()
        _run_passes(emitter, "cse")  # merges constants and shuffles, and drops vectors that were only split again
        yield emitter


@contextmanager
def converted(program: Program, target: Target, launcher: LauncherName, locations: bool) -> Iterator[Emitter]:
    with emitted(program, target, launcher, locations) as emitter:
        _run_passes(emitter, f"convert-scf-to-cf,{emitter.conversion},reconcile-unrealized-casts")
        emitter.finish_conversion()
        yield emitter


def compile_program(
    program: Program, target: Target, launcher: LauncherName, locations: bool = False, with_asm: bool = True
) -> Binary:
    with converted(program, target, launcher, locations) as emitter:
        source = text_with_line_table(emitter) if locations else emitter.module.operation.get_asm(assume_verified=True)
    flags = ["--compile-from=executable-targets"] + ["--compile-to=hal"] * (launcher != "iree")
    output, assembly = iree_compile(source, flags, target, dumped=emitter.assembly_suffix if with_asm else "")
    return Binary(emitter.own_assembly(assembly.decode()), output if launcher == "iree" else b"")


def iree_compile(source: str, flags: list[str], target: Target, dumped: str = "") -> tuple[bytes, bytes]:
    """Its output, and the file with the suffix `dumped` among those that it makes on the way.

    It runs in a process of its own, since LLVM aborts on what it cannot compile, and its flags are global.
    """
    with scratch_folder() as folder:
        kind = "binaries" if target.backend == "cuda" else "intermediates"
        dump = [f"--iree-hal-dump-executable-{kind}-to={folder}"] if dumped else []
        environment = os.environ | {"TMPDIR": str(folder)}  # for the linker's files
        try:
            command = [find_tool("iree-compile"), "-", *_FLAGS, *flags, *dump]
            done = subprocess.run(command, input=source.encode(), capture_output=True, env=environment)
        except (OSError, ValueError) as error:
            raise CompilerError(f"iree-compile could not be started: {_cause(str(error))}") from None
        files = list(folder.glob(f"*{dumped}")) if dumped else []
        # After some errors, LLVM goes on to a useless binary. A file that cannot be made is no error to IREE.
        if done.returncode or b"error: " in done.stderr or (dumped and not files):
            cause = _cause(done.stderr.decode(errors="replace")) or f"exit status {done.returncode}"
            raise CompilerError(f"IREE could not compile the kernel for {target.name}: {cause}")
        return done.stdout, files[0].read_bytes() if dumped else b""
