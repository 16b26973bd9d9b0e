"""Checks that a tensor is plain memory."""

from __future__ import annotations

import torch

from wavegen.ops.context import refuse

from .internals import is_batched_by_autograd


def check_tensor(name: str, tensor: torch.Tensor) -> None:
    """That a kernel can address its elements."""
    if tensor.is_nested:
        raise refuse(f"{name} is a nested tensor; pad it, or pass its values and offsets as tensors of their own")
    if tensor.layout != torch.strided:
        raise refuse(f"{name} has the layout {tensor.layout}; kernels take dense tensors, so use {name}.to_dense()")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise refuse(f"{name} is on {tensor.device}; kernels run on CPU and CUDA tensors")
    if tensor.is_neg():
        raise refuse(f"{name} is a lazily negated view, whose memory has the other sign; use {name}.resolve_neg()")
    if not tensor.is_meta:
        _check_memory(name, tensor)


def _check_memory(name: str, tensor: torch.Tensor) -> None:
    try:
        address = tensor.data_ptr()
        present = not tensor.numel() or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        address, present = 0, False
    if not present and is_batched_by_autograd(tensor):
        raise refuse(
            "torch.autograd's is_grads_batched=True and vectorize=True cannot batch a kernel; leave that out, or, for a"
            " wg.function, use torch.func.jacrev, or torch.vmap over torch.autograd.grad"
        )
    if not present:
        raise refuse(f"{name} has no memory: it is a wrapper (as under torch.vmap), or its storage was freed")
    if address % tensor.itemsize:
        raise refuse(f"the address of {name} is not a multiple of its elements' {tensor.itemsize} bytes; clone it")
