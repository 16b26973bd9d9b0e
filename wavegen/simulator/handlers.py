"""What runs each op and record that needs more than its inputs, and which targets have it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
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
    "atomic": memory_ops.atomic,
    "load_shared": memory_ops.load_shared,
    "store_shared": memory_ops.store_shared,
    "barrier": sync_ops.barrier,
    "print": lambda wave, node, *inputs: wave.workgroup.printer.add(wave.index, node, *inputs),
    "WaveSync": lambda wave, node: wave.sync(),
    "Pin": wgmma_ops.pin,
}
_AMD: dict[str, Handler] = {"Mfma": matrix_ops.mfma}
_NVIDIA: dict[str, Handler] = {"MmaSync": matrix_ops.mma_sync, "NamedBarrier": sync_ops.named_barrier}
_COPIES: dict[str, Handler] = {
    "CopyAsync": copy_ops.copy_async,
    "CopyCommit": copy_ops.copy_commit,
    "CopyWait": copy_ops.copy_wait,
}
_WGMMA: dict[str, Handler] = {
    "Wgmma": wgmma_ops.wgmma,
    "WgmmaFence": wgmma_ops.wgmma_fence,
    "WgmmaCommit": wgmma_ops.wgmma_commit,
    "WgmmaWait": wgmma_ops.wgmma_wait,
}
_TMA: dict[str, Handler] = {
    "TmaLoad": copy_ops.tma_load,
    "TmaStore": copy_ops.tma_store,
    "TmaStoreWait": copy_ops.tma_store_wait,
    "PrefetchMap": copy_ops.prefetch_map,
}
_MBARRIERS: dict[str, Handler] = {
    "CopyArrive": copy_ops.copy_arrive,
    "MbarrierInit": sync_ops.mbarrier_init,
    "MbarrierInitFence": sync_ops.mbarrier_init_fence,
    "MbarrierExpect": sync_ops.mbarrier_expect,
    "MbarrierArrive": sync_ops.mbarrier_arrive,
    "MbarrierWait": sync_ops.mbarrier_wait,
}
_CLUSTERS: dict[str, Handler] = {"ClusterSync": sync_ops.cluster_sync, "LoadFromCluster": memory_ops.load_from_cluster}


@cache
def _handlers(target: Target) -> dict[str, Handler]:
    """Those of the features that the target lists."""
    wgmma = any(atom.name == "wgmma" for atom in target.atoms)
    by_feature: list[tuple[bool, dict[str, Handler]]] = [
        (True, _EVERYWHERE),
        (target.backend == "rocm", _AMD),
        (target.backend == "cuda", _NVIDIA),
        (target.copy_async, _COPIES),
        (target.load_matrix, {"LoadMatrix": matrix_ops.load_matrix}),
        (target.store_matrix, {"StoreMatrix": matrix_ops.store_matrix}),
        (target.mbarriers, _MBARRIERS),
        (target.tma, _TMA),
        (wgmma, _WGMMA),
        (wgmma or target.tma, {"ProxyFence": lambda wave, node: wave.proxy_fence()}),
        (target.max_cluster > 1, _CLUSTERS),
        (target.moves_registers, {"SetRegisters": sync_ops.set_registers}),
    ]
    return {name: handler for present, handlers in by_feature if present for name, handler in handlers.items()}


def handler_of(node: Node, target: Target) -> Handler:
    if handler := _handlers(target).get(name_of(node)):
        return handler
    raise Fault(f"does not exist on {target.name} for inputs ({', '.join(str(value.type) for value in node.inputs)})")
