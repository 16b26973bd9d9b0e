"""What torch is doing around a call."""

from __future__ import annotations

import torch
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing

from .internals import dispatch_mode_count, has_pre_dispatch_mode

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    """Whether a tracer, or a mode such as selective checkpointing, must see each op."""
    return is_dynamo_compiling() or dispatch_mode_count() > 0 or has_pre_dispatch_mode() or is_tracing()


def is_recorded() -> bool:
    """Whether `make_fx` or `torch.jit.trace` makes a graph of the ops, and so would miss anything else."""
    if not is_watched():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return is_tracing() or get_proxy_mode() is not None


def has_elements(x: torch.Tensor) -> bool:
    """Meta tensors have none, and subclasses such as fake tensors may not."""
    return type(x) in PLAIN_TENSORS and not x.is_meta


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)
