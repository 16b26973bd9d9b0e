"""The module around a kernel: its target, its export and, for the IREE runtime, the function that dispatches it.

All is written at the level of IREE's HAL, which skips the phases that would only derive the same from tensors.
"""

from __future__ import annotations

import platform

from wavegen.ir import Interface
from wavegen.targets import Target

from .binary import LauncherName, block_bytes

LAYOUT = "#hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer, ReadOnly>]>"


def _gpu_limits(target: Target, features: str) -> str:
    threads = target.lanes * target.max_waves
    return f"""iree_codegen.target_info = #iree_gpu.target<arch = "{target.name}", features = "{features}", wgp = <
        compute = fp32|int64|int32, storage = b64|b32|b16|b8, subgroup = shuffle,
        subgroup_size_choices = [{target.lanes}], max_workgroup_sizes = [{threads}, 1, 1],
        max_thread_count_per_workgroup = {threads}, max_workgroup_memory_bytes = {target.shared_bytes},
        max_workgroup_counts = [2147483647, 1, 1]>>"""


def _executable_target(target: Target) -> str:
    # IREE's flags know no Hopper, but its serializer takes any architecture from this attribute.
    if target.backend == "cuda":
        return f'<"cuda", "cuda-nvptx-fb", {{{_gpu_limits(target, "+ptx83")}}}>'
    if target.backend == "rocm":
        return f'<"rocm", "rocm-hsaco-fb", {{abi = "hip", {_gpu_limits(target, "")}}}>'
    arm = platform.machine().lower() in ("arm64", "aarch64")
    format, architecture = ("arm_64", "aarch64") if arm else ("x86_64", "x86_64")
    return f"""<"llvm-cpu", "embedded-elf-{format}", {{cpu = "host", cpu_features = "host", debug_symbols = false,
        target_triple = "{architecture}-unknown-unknown-eabi-elf", ukernels = "none", link_ukernel_bitcode = false}}>"""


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


def module_text(name: str, interface: Interface, target: Target, launcher: LauncherName, declarations: str) -> str:
    if target.backend == "cpu":
        launch = f"workgroup_local_memory = {interface.shared_bytes}"
    else:
        size = f"[{interface.threads} : index, 1 : index, 1 : index]"
        launch = f"workgroup_size = {size}, subgroup_size = {target.lanes}"
    return f"""module {{
  hal.executable public @kernel {{
    hal.executable.variant public @{target.backend} target({_executable_target(target)}) {{
      hal.executable.export public @{name} ordinal(0) layout({LAYOUT}) <{launch}>
      builtin.module {{
        {declarations}
      }}
    }}
  }}
  {_dispatcher(name, interface, target.backend) if launcher == "iree" else ""}
}}"""
