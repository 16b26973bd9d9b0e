"""The module around a kernel: its target, its export and, for the IREE runtime, the function that dispatches it.

All is written at the level of IREE's HAL, which skips the phases that would only derive the same from tensors.
"""

from __future__ import annotations

import platform

from wavegen.ir import Interface
from wavegen.targets import Target

from .binary import LauncherName, block_bytes, constant_count
from .ptx_version import NEWEST_PTX

# CUDA refuses an empty grid, and IREE skips one only if all its three counts are 0.
_COUNT = """count(%device: !hal.device, %workgroups: index) -> (index, index, index) {
        %one = arith.constant 1 : index
        %rest = arith.minui %workgroups, %one : index
        hal.return %workgroups, %rest, %rest : index, index, index
      }"""
_CPU_ABI = "!llvm.ptr, !llvm.ptr, !llvm.ptr"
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
        return f'<"cuda", "cuda-nvptx-fb", {{{_gpu_limits(target, features)}}}>'
    if target.backend == "rocm":
        return f'<"rocm", "rocm-hsaco-fb", {{abi = "hip", {_gpu_limits(target, "")}}}>'
    format = architecture().replace("aarch64", "arm_64")
    cpu, features = (portable_cpu(target)[0], "") if portable else ("host", "host")
    return f"""<"llvm-cpu", "embedded-elf-{format}", {{cpu = "{cpu}", cpu_features = "{features}",
        target_triple = "{architecture()}-unknown-unknown-eabi-elf", debug_symbols = false, ukernels = "none",
        link_ukernel_bitcode = false}}>"""


def _dispatcher(name: str, interface: Interface, variant: str) -> str:
    return f"""
  util.global private @executable : !hal.executable
  util.initializer {{
    %first = arith.constant 0 : index
    %any = arith.constant -1 : i64
    %device = hal.devices.get %first : !hal.device
    %executable = hal.executable.create device(%device : !hal.device) affinity(%any)
        target(@kernel::@{variant}) : !hal.executable
    util.global.store %executable, @executable : !hal.executable
    util.return
  }}
  util.func public @run(%arguments: !hal.buffer_view, %workgroups: i32) {{
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %size = arith.constant {block_bytes(interface)} : index
    %any = arith.constant -1 : i64
    %forever = arith.constant -1 : i32
    %count = arith.index_cast %workgroups : i32 to index
    %device = hal.devices.get %zero : !hal.device
    %executable = util.global.load @executable : !hal.executable
    %function = hal.executable.lookup.function target(%executable : !hal.executable)
        function(@kernel::@{variant}::@{name}) : i64
    %block = hal.buffer_view.buffer<%arguments : !hal.buffer_view> : !hal.buffer
    %commands = hal.command_buffer.create device(%device : !hal.device) mode(OneShot) categories("Transfer|Dispatch")
        affinity(%any) : !hal.command_buffer
    hal.command_buffer.dispatch<%commands : !hal.command_buffer> target(%executable : !hal.executable)[%function]
        workgroups([%count, %one, %one]) bindings([(%block : !hal.buffer)[%zero, %size]]) flags("None")
    hal.command_buffer.execution_barrier<%commands : !hal.command_buffer> source("Dispatch|Transfer|CommandRetire")
        target("CommandIssue|Dispatch|Transfer") flags("None")
    hal.command_buffer.finalize<%commands : !hal.command_buffer>
    %now = util.null : !hal.fence
    %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
    hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%now) signal(%done) commands(%commands)
        flags("None")
    %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
    util.status.check_ok %status, "the kernel failed"
    util.return
  }}"""


def assembled_text(name: str, interface: Interface, target: Target, ptx: str) -> str:
    """A saved kernel's executable around its finished PTX, which no later pass of IREE can then change."""
    return _executable(name, interface, target, "saved", _objects(f"{name}.ptx", ptx.encode()))


def linked_text(name: str, interface: Interface, target: Target, bitcode: bytes) -> str:
    """The same on the CPU, around the bitcode of `with_body_apart`. IREE would narrow each f64 that it could see."""
    body = f"llvm.func @{name}_body({_CPU_ABI}) -> i32 attributes {{hal.import.bitcode = true}}"
    code = f"builtin.module {{ {_forwarder(name)} {body} }}"
    return _executable(name, interface, target, "saved", _objects(f"{name}.bc", bitcode), code)


def with_body_apart(name: str, module: str) -> str:
    """IREE gives a CPU's entry point internal linkage, so only another function can be linked against."""
    return module.replace(f"llvm.func @{name}(", f"{_forwarder(name)} llvm.func @{name}_body(", 1)


def _forwarder(name: str) -> str:
    return f"""llvm.func @{name}(%environment: !llvm.ptr, %dispatch: !llvm.ptr, %workgroup: !llvm.ptr) -> i32 {{
      %status = llvm.call @{name}_body(%environment, %dispatch, %workgroup) : ({_CPU_ABI}) -> i32
      llvm.return %status : i32
    }}"""


def _objects(path: str, content: bytes) -> str:
    data = f'dense<"0x{content.hex()}"> : vector<{len(content)}xi8>'
    return f'objects([#hal.executable.object<{{path = "{path}", data = {data}}}>])'


def _executable(
    name: str, interface: Interface, target: Target, launcher: LauncherName, objects: str = "", code: str = ""
) -> str:
    saved, launch = launcher == "saved", []
    if target.backend != "cpu":
        size = f"[{interface.threads} : index, 1 : index, 1 : index]"
        launch += [f"workgroup_size = {size}", f"subgroup_size = {target.lanes}"]
    if (not saved) if target.backend == "cpu" else objects:  # a saved kernel's scratch on the CPU is a binding
        launch.append(f"workgroup_local_memory = {interface.shared_bytes}")
    properties = f"<{', '.join(launch)}>" if launch else ""
    # Unless it is lazy, IREE links it with a model's own CPU code as one of two variants, and loads only the other.
    lazy = "lazy" if saved and target.backend == "cpu" else ""
    return f"""hal.executable public {lazy} @{f"{name}_executable" if saved else "kernel"} {{
    hal.executable.variant public @{target.backend} target({executable_target(target, saved)}) {objects} {{
      hal.executable.export public @{name} ordinal(0) layout({layout(interface, target, launcher)})
          {_COUNT if saved else ""} {properties}
      {code}
    }}
  }}"""


def module_text(name: str, interface: Interface, target: Target, launcher: LauncherName, declarations: str) -> str:
    executable = _executable(name, interface, target, launcher, code=f"builtin.module {{ {declarations} }}")
    return f"module {{ {executable} {_dispatcher(name, interface, target.backend) if launcher == 'iree' else ''} }}"
