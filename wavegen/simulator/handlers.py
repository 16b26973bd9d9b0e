"""What runs each op and record that needs more than its inputs, and which targets have it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from wavegen.ir import Node
from wavegen.targets import Target

from . import copy_ops, matrix_ops, memory_ops, sync_ops, wgmma_ops
from .errors import Fault, name_of
from .shared import SHARED_BASE

# Takes the wave, the node and its inputs. Gives its one result, or a list of any other number.
Handler = Callable[..., Any]

_EVERYWHERE: dict[str, Handler] = {
    "thread_id": lambda wave, node: (wave.index * len(wave.lanes) + wave.lanes).astype(np.int32),
    "workgroup_id": lambda wave, node: np.int32(wave.workgroup.index),
    "workgroup_count": lambda wave, node: np.int32(wave.workgroup.launch.workgroups),
    "shared_base": lambda wave, node: np.int32(SHARED_BASE),
    "load": memory_ops.load,
    "store": memory_ops.store,
    "atomic_add": memory_ops.atomic_add,
    "load_shared": memory_ops.load_shared,
    "store_shared": memory_ops.store_shared,
    "barrier": sync_ops.barrier,
    "print": lambda wave, node, *inputs: wave.workgroup.printer.add(wave.index, node, *inputs),
    "WaveSync": lambda wave, node: wave.sync(),
    "Pin": wgmma_ops.pin,
}
_AMD: dict[str, Handler] = {"Mfma": matrix_ops.mfma}
_AMPERE: dict[str, Handler] = {
    "MmaSync": matrix_ops.mma_sync,
    "LoadMatrix": matrix_ops.load_matrix,
    "CopyAsync": copy_ops.copy_async,
    "CopyCommit": copy_ops.copy_commit,
    "CopyWait": copy_ops.copy_wait,
    "NamedBarrier": sync_ops.named_barrier,
}
_HOPPER: dict[str, Handler] = {
    "Wgmma": wgmma_ops.wgmma,
    "WgmmaFence": wgmma_ops.wgmma_fence,
    "WgmmaCommit": wgmma_ops.wgmma_commit,
    "WgmmaWait": wgmma_ops.wgmma_wait,
    "StoreMatrix": matrix_ops.store_matrix,
    "TmaLoad": copy_ops.tma_load,
    "TmaStore": copy_ops.tma_store,
    "TmaStoreWait": copy_ops.tma_store_wait,
    "PrefetchMap": copy_ops.prefetch_map,
    "ProxyFence": lambda wave, node: wave.proxy_fence(),
    "MbarrierInit": sync_ops.mbarrier_init,
    "MbarrierInitFence": sync_ops.mbarrier_init_fence,
    "MbarrierExpect": sync_ops.mbarrier_expect,
    "MbarrierArrive": sync_ops.mbarrier_arrive,
    "MbarrierWait": sync_ops.mbarrier_wait,
    "ClusterSync": sync_ops.cluster_sync,
    "LoadFromCluster": memory_ops.load_from_cluster,
    "SetRegisters": sync_ops.set_registers,
}
_BY_BACKEND = {"cuda": _AMPERE, "rocm": _AMD}


def handler_of(node: Node, target: Target) -> Handler:
    name = name_of(node)
    for handlers in (_EVERYWHERE, _BY_BACKEND.get(target.backend, {}), _HOPPER if target.tma else {}):
        if name in handlers:
            return handlers[name]
    raise Fault(f"does not exist on {target.name} for inputs ({', '.join(str(value.type) for value in node.inputs)})")
