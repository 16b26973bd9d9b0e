"""What torch is doing around a call."""

from __future__ import annotations

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    """Whether a tracer, or a mode such as selective checkpointing, must see each op."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def has_elements(x: torch.Tensor) -> bool:
    """Meta tensors have none, and subclasses such as fake tensors may not."""
    return type(x) in PLAIN_TENSORS and not x.is_meta


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)
