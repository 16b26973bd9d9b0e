"""The module around a kernel: its executable and, for the IREE runtime, the function that dispatches that.

All is built at the level of IREE's HAL, which skips the phases that would only derive the same from tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, util

from wavegen.ir import Interface
from wavegen.targets import Target

from .binary import LauncherName, block_bytes
from .host import executable_target, layout
from .host_ops import constant, first_device, function, initializer, inside, to_index, type_named

_ANY_QUEUE = _FOREVER = -1


def module_around(code: Any, name: str, interface: Interface, target: Target, launcher: LauncherName) -> Any:
    """`code` is a module with the kernel's function `name`. It moves into the new one."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        with executable(name, interface, target, launcher):
            ir.InsertionPoint.current.insert(code)
        if launcher == "iree":
            _add_run(entry_point(name, target, launcher), interface)
    return module


def entry_point(name: str, target: Target, launcher: LauncherName) -> list[str]:
    """The symbols of the executable, its variant and its export. A model may hold many saved kernels."""
    return [f"{name}_executable" if launcher == "saved" else "kernel", target.backend, name]


@contextmanager
def executable(
    name: str, interface: Interface, target: Target, launcher: LauncherName, objects: Sequence[Any] = ()
) -> Iterator[None]:
    """Adds one that exports `name`, and moves the insertion point to where its module of code belongs."""
    saved, cpu = launcher == "saved", target.backend == "cpu"
    symbol, variant_symbol, _ = entry_point(name, target, launcher)
    launch = {}
    if not cpu:
        launch["workgroup_size"] = ir.ArrayAttr.get([index_attribute(size) for size in (interface.threads, 1, 1)])
        launch["subgroup_size"] = index_attribute(target.lanes)
    if (not saved) if cpu else objects:  # a saved kernel's scratch on the CPU is a binding
        launch["workgroup_local_memory"] = index_attribute(interface.shared_bytes)
    # Unless it is lazy, IREE links it with a model's own CPU code as one of two variants, and loads only the other.
    with inside(hal.ExecutableOp(symbol, sym_visibility="public", lazy=saved and cpu).body):
        variant = hal.ExecutableVariantOp(
            variant_symbol,
            ir.Attribute.parse(executable_target(target, portable=saved)),
            sym_visibility="public",
            objects=ir.ArrayAttr.get(objects) if objects else None,
        )
        with inside(variant.body):
            bindings = ir.Attribute.parse(layout(interface, target, launcher))
            export = hal.ExecutableExportOp(
                name, bindings, sym_visibility="public", ordinal=index_attribute(0), **launch
            )
            if saved:
                _count_workgroups(export)
            yield
            hal.executable_variant_end()
        hal.executable_end()


def index_attribute(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)


def _count_workgroups(export: Any) -> None:
    """CUDA refuses an empty grid, and IREE skips one only if all its three counts are 0."""
    with inside(export.workgroup_count, [type_named("!hal.device"), ir.IndexType.get()]) as (_, workgroups):
        rest = arith.minui(workgroups, constant(1, "index"))
        hal.return_([workgroups, rest, rest])


def _add_run(entry: list[str], interface: Interface) -> None:
    """The function `run(argument block, workgroups)`, which dispatches the kernel and waits for it."""
    stage, category = hal.ExecutionStageBitfield, hal.CommandCategoryBitfield
    loaded_type, no_flags = type_named("!hal.executable"), ir.IntegerAttr.get(type_named("i64"), 0)
    util.GlobalOp("executable", loaded_type, sym_visibility="private")
    with initializer():
        util.global_store(hal.executable_create(first_device(), constant(_ANY_QUEUE), entry[:2], []), "executable")
    with function("run", "public", [type_named("!hal.buffer_view"), type_named("i32")], []) as (view, workgroups):
        device, queue, zero, one = first_device(), constant(_ANY_QUEUE), constant(0, "index"), constant(1, "index")
        loaded = util.global_load(loaded_type, "executable")
        kernel, grid = hal.executable_lookup_function(loaded, entry), (to_index(workgroups), one, one)
        block, size = hal.buffer_view_buffer(type_named("!hal.buffer"), view), constant(block_bytes(interface), "index")
        once = hal.CommandBufferModeBitfield.OneShot
        commands = hal.command_buffer_create(device, once, category.Transfer | category.Dispatch, queue)
        hal.command_buffer_dispatch(commands, loaded, kernel, *grid, [], [block], [zero], [size], no_flags)
        work = stage.Dispatch | stage.Transfer
        hal.command_buffer_execution_barrier(commands, work | stage.CommandRetire, work | stage.CommandIssue, no_flags)
        hal.command_buffer_finalize(commands)
        now, done = util.null(type_named("!hal.fence")), hal.fence_create(device, no_flags)
        hal.device_queue_execute(device, queue, now, done, commands, no_flags)
        status = hal.fence_await(constant(_FOREVER, "i32"), no_flags, [done])
        util.status_check_ok(status, message="the kernel failed")
        util.return_([])
