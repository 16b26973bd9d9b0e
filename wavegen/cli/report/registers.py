"""How many registers a kernel takes, as its target's assembler counts them."""

from __future__ import annotations

import re
import shutil
import subprocess
from dataclasses import dataclass, field

from wavegen.codegen.scratch import scratch_folder
from wavegen.targets import Target

_PTXAS_SECONDS = 300


@dataclass(frozen=True)
class Registers:
    source: str  # who counted, or why no one did
    figures: dict[str, int] = field(default_factory=dict)
    complaints: list[str] = field(default_factory=list)


def count_registers(asm: str, target: Target) -> Registers:
    if target.backend == "cuda":
        return _from_ptxas(asm, target)
    if target.backend == "rocm":
        keys = {"vector": "vgpr", "accumulator": "agpr", "scalar": "sgpr", "spilled vector": "vgpr_spill"}
        patterns = {f"{kind} registers": rf"\.{key}_count:\s+(\d+)" for kind, key in keys.items()}
        return Registers("From the assembly's metadata.", _figures(patterns, asm))
    named = set(re.findall(r"(?:%[xyz]mm|\b[vqz])(\d+)\b", asm))
    return Registers("Those that the assembly names.", {"vector registers": len(named)})


def _from_ptxas(ptx: str, target: Target) -> Registers:
    ptxas = shutil.which("ptxas")
    if ptxas is None:
        return Registers("Registers are not counted: ptxas is not on the PATH. The package nvidia-cuda-nvcc has one.")
    with scratch_folder() as folder:
        source = folder / "kernel.ptx"
        source.write_text(ptx)
        command = [ptxas, "-v", f"-arch={target.name}", "-o", str(source.with_suffix(".cubin")), str(source)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PTXAS_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return Registers("Registers are not counted: ptxas did not run to its end.", complaints=[str(error)])
    if done.returncode:
        return Registers("Registers are not counted: ptxas failed.", complaints=done.stderr.splitlines()[:5])
    figures = _figures({"registers a thread": r"Used (\d+) registers"}, done.stderr)
    handed = {"a producer's": "dec", "a consumer's": "inc"}
    figures |= _figures(
        {f"{who}, after setmaxnreg": rf"setmaxnreg\.{way}\S* (\d+)" for who, way in handed.items()}, ptx
    )
    figures |= _figures({"bytes spilled": r"(\d+) bytes spill stores"}, done.stderr)
    # ptxas tells of serialised wgmma and of an ignored setmaxnreg in notes numbered C75xx.
    return Registers("From ptxas.", figures, re.findall(r"^.*(?:C75\d\d|warning).*$", done.stderr, re.MULTILINE))


def _figures(patterns: dict[str, str], text: str) -> dict[str, int]:
    return {label: int(found[1]) for label, pattern in patterns.items() if (found := re.search(pattern, text))}
