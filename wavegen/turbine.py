"""Exports a torch module that calls wavegen kernels through `iree.turbine.aot`, as one module."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .codegen.splicing import splice
from .ir import Error
from .runtime.devices import target_for
from .runtime.placeholders import NAMESPACE, recorded_calls
from .targets import find_target

if find_spec("iree.turbine") is None:
    raise ModuleNotFoundError("wavegen.turbine needs iree-turbine, which the extra of that name installs")

from iree.turbine import aot

__all__ = ["export"]


def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any] | None = None, *,
    dynamic_shapes: Any = None, target: str | None = None, **options: Any,
) -> aot.ExportOutput:  # fmt: skip
    """As `aot.export(module, args=args, ...)`, with each kernel compiled for `target` and put into the module.

    By default the target is that of the first tensor's device. `options`, such as `function_name`, go to turbine.
    """
    if not isinstance(module, torch.nn.Module):
        raise Error(f"export takes a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(args, tuple | list):
        raise Error(f"args must be a tuple of the module's arguments, not {type(args).__name__}")
    devices = [x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and not x.is_meta]
    chosen = target_for([*devices, torch.device("cpu")][0]) if target is None else find_target(target)
    # Dynamo would look inside a kernel's call, so the trace is not strict.
    with torch.no_grad(), recorded_calls(chosen) as calls:
        program = torch.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    exported = aot.export(program.run_decompositions(aot.current_aot_decompositions()), **options)
    splice(exported.mlir_module, NAMESPACE, calls, chosen)
    return exported
