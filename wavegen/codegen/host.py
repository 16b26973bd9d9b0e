"""The host's CPU, and the attributes that describe a kernel to IREE. Its bindings can only parse those from text."""

from __future__ import annotations

import platform

from wavegen.ir import Interface
from wavegen.targets import Target

from .binary import LauncherName, constant_count
from .ptx_version import NEWEST_PTX

# By the bytes of a vector: a level of x86-64, and those of its features that IREE's runtime can be asked about.
_X86_LEVELS = {
    16: ("x86-64-v2", ("sse4.2",)),
    32: ("x86-64-v3", ("avx2", "fma", "f16c")),
    64: ("x86-64-v4", ("avx512f", "avx512vl", "avx512dq", "avx512bw", "avx512cd")),
}


def architecture() -> str:
    return "aarch64" if platform.machine().lower() in ("arm64", "aarch64") else "x86_64"


def portable_cpu(target: Target) -> tuple[str, tuple[str, ...]]:
    """The least CPU with the target's vectors. A saved kernel uses no more, so it runs on others than this one."""
    return _X86_LEVELS[target.vector_bytes] if architecture() == "x86_64" else ("generic", ())


def layout(interface: Interface, target: Target, launcher: LauncherName) -> str:
    written, constants = [False], 0
    if launcher == "saved":
        cpu = target.backend == "cpu"
        written = [slot.written for slot in interface.tensors] + [True] * cpu
        constants = constant_count(interface) + cpu
    bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer{'' if each else ', ReadOnly'}>" for each in written)
    return f"#hal.pipeline.layout<constants = {constants}, bindings = [{bindings}]>"


def _gpu_limits(target: Target, features: str) -> str:
    threads = target.lanes * target.max_waves
    return f"""iree_codegen.target_info = #iree_gpu.target<arch = "{target.name}", features = "{features}", wgp = <
        compute = fp32|int64|int32, storage = b64|b32|b16|b8, subgroup = shuffle,
        subgroup_size_choices = [{target.lanes}], max_workgroup_sizes = [{threads}, 1, 1],
        max_thread_count_per_workgroup = {threads}, max_workgroup_memory_bytes = {target.shared_bytes},
        max_workgroup_counts = [2147483647, 1, 1]>>"""


def executable_target(target: Target, portable: bool, ptx: int = NEWEST_PTX) -> str:
    # IREE's flags know no Hopper, but its serializer takes any architecture from this attribute.
    if target.backend == "cuda":
        features = f"+ptx{ptx}"
        return f'#hal.executable.target<"cuda", "cuda-nvptx-fb", {{{_gpu_limits(target, features)}}}>'
    if target.backend == "rocm":
        return f'#hal.executable.target<"rocm", "rocm-hsaco-fb", {{abi = "hip", {_gpu_limits(target, "")}}}>'
    format = architecture().replace("aarch64", "arm_64")
    cpu, features = (portable_cpu(target)[0], "") if portable else ("host", "host")
    return f"""#hal.executable.target<"llvm-cpu", "embedded-elf-{format}", {{cpu = "{cpu}",
        cpu_features = "{features}", target_triple = "{architecture()}-unknown-unknown-eabi-elf",
        debug_symbols = false, ukernels = "none", link_ukernel_bitcode = false}}>"""
