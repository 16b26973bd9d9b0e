"""`wg.load`: a saved kernel on torch tensors, with IREE's runtime alone."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from wavegen.codegen.binary import BUFFER_ALIGNMENT
from wavegen.codegen.host import architecture
from wavegen.forking import delaying_forks
from wavegen.ir import Error, f32
from wavegen.ir.source import Parameter, Traced
from wavegen.ops.context import refuse
from wavegen.runtime.calling.arguments import Arguments, check_arguments, check_runnable
from wavegen.runtime.calling.marks import mark_writes
from wavegen.runtime.calling.overlap import find_aliases, views_of
from wavegen.runtime.torch_link.eager import is_recorded

from . import saved_file
from .exporting import check_not_exporting
from .saved_file import Manifest, PathLike

if TYPE_CHECKING:
    from wavegen.runtime.launching.iree_module import IreeMain


@delaying_forks()
def load(path: PathLike) -> SavedKernel:
    """The kernel that `compiled.save` wrote. The file holds machine code, so load only one that you trust."""
    file = saved_file.checked_path(path)
    return SavedKernel(file, *saved_file.read(file))


class SavedKernel:
    """Call it as the kernel was called, without the compile-time constants."""

    def __init__(self, path: Path, vmfb: bytes, manifest: Manifest) -> None:
        self._path, self._vmfb, self._manifest, self._contract = path, vmfb, manifest, manifest.contract
        self._device_type = "cpu" if manifest.target == "cpu" else "cuda"
        by_either, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        names = [each.name for each in self._contract.parameters]
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, by_either, default=manifest.defaults.get(name, required)) for name in names]
        )
        self._check_machine()
        self._main = cache(self._instantiate)
        if self._device_type == "cpu":  # so that a CPU which lacks a feature is told here
            self._main(torch.device("cpu"), os.getpid())

    def __repr__(self) -> str:
        return f"<kernel {self._contract.name}{self.__signature__}, saved for {self._manifest.target}>"

    def __reduce__(self) -> tuple[type[SavedKernel], tuple[Path, bytes, Manifest]]:
        """With its code, since the file may change or go."""
        return SavedKernel, (self._path, self._vmfb, self._manifest)

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **keywords)
        check_not_exporting("a loaded kernel", "its file is a finished module; call the kernel itself")
        if is_recorded():
            raise refuse("a tracer cannot record a loaded kernel; call the kernel itself")
        contract = self._contract
        try:
            values = self._manifest.defaults | self.__signature__.bind(*args, **keywords).arguments
        except TypeError as error:
            raise refuse(f"{contract.name}{self.__signature__} was called wrongly: {error}") from None
        arguments = self._checked([values[each.name] for each in contract.parameters])
        mark_writes(contract.name, arguments.tensors, contract.written)
        if arguments.device.type == "cpu":
            self._run(arguments, values, nullcontext())
        else:
            from wavegen.runtime.launching.cuda_context import in_primary_context, on_device
            from wavegen.runtime.launching.iree_cuda_launcher import is_capturing

            with on_device(arguments.device.index):
                if is_capturing(arguments.device.index):
                    raise refuse("a saved kernel cannot be captured in a CUDA graph, as IREE has its own stream")
                self._run(arguments, values, in_primary_context(arguments.device.index))
        increment_version([arguments.tensors[name] for name in contract.written])

    def _run(
        self, arguments: Arguments, values: Mapping[str, Any], irees_context: AbstractContextManager[None]
    ) -> None:
        contract, tensors, device = self._contract, arguments.tensors, arguments.device
        main = self._main(device, os.getpid())
        inputs = {each.name: _input(each, tensors.get(each.name, values[each.name])) for each in contract.inputs}
        if device.type == "cuda":  # IREE's stream is its own
            torch.cuda.current_stream(device).synchronize()
        try:
            with irees_context:
                main.run(list(inputs.values()))
        except Error as error:
            sizes = ", ".join(f"{dim}={size}" for dim, size in arguments.sizes.items())
            raise refuse(f"{error.message}. This call has {sizes or 'no dims'}") from None
        for name in (each.name for each in contract.results):
            if inputs[name] is not tensors[name]:
                with torch.inference_mode():  # in which any tensor may be written
                    tensors[name].copy_(inputs[name])

    def _check_machine(self) -> None:
        from wavegen.runtime.launching.iree_module import RUNTIME_VERSION

        path, manifest, installed = self._path, self._manifest, saved_file.minor_version(RUNTIME_VERSION)
        if manifest.iree != installed:
            raise refuse(f"{path} was saved with IREE {manifest.iree}, but this is IREE {installed}; save it again")
        if self._device_type == "cpu" and manifest.architecture != architecture():
            raise refuse(f"{path} was saved for the architecture {manifest.architecture}, not {architecture()}")
        if self._device_type == "cuda" and (torch.version.hip or not torch.cuda.is_available()):
            raise refuse(f"{path} was saved for the target {manifest.target}, but there is no CUDA device here")

    def _check_card(self, index: int) -> None:
        from wavegen.runtime.launching.cuda_context import check_driver, device_limit

        path, manifest, capability = self._path, self._manifest, torch.cuda.get_device_capability(index)
        card = f"{torch.cuda.get_device_name(index)} (compute capability {capability[0]}.{capability[1]})"
        if capability < (8, 0) or (manifest.target == "sm_90a" and capability != (9, 0)):
            raise refuse(f"{path} was saved for the target {manifest.target}, which {card} does not run")
        check_driver(self._vmfb, str(path))
        if manifest.shared_bytes > (limit := device_limit(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")):
            raise refuse(
                f"{path} needs {manifest.shared_bytes} bytes of shared memory, but {card} has {limit}; save it on that"
                " card, or with smaller tiles"
            )

    @delaying_forks()
    def _instantiate(self, device: torch.device, process: int) -> IreeMain:
        from wavegen.runtime.launching.cpu_launcher import workers
        from wavegen.runtime.launching.iree_module import SETUP_LOCK, IreeMain

        with SETUP_LOCK:
            if device.type == "cpu":
                return IreeMain(self._vmfb, workers(process))
            from wavegen.runtime.launching.cuda_context import in_primary_context
            from wavegen.runtime.launching.iree_cuda_launcher import hal_device

            self._check_card(device.index)
            with in_primary_context(device.index):
                return IreeMain(self._vmfb, hal_device(device.index))

    def _checked(self, args: Sequence[Any]) -> Arguments:
        """The module checks the lengths itself."""
        contract = self._contract
        for parameter, value in zip(contract.parameters, args):
            if parameter.kind == "memory" and (value is None) != (parameter.dtype is None):
                saved = "None" if parameter.dtype is None else "a tensor"
                raise refuse(f"{parameter.name} was {saved} when the kernel was saved, so it must be {saved} now")
        arguments = check_arguments(contract.parameters, args)
        check_runnable(arguments)
        if arguments.device.type != self._device_type:
            target = self._manifest.target
            raise refuse(f"{self._path} was saved for the target {target}, so it cannot run on {arguments.device}")
        views = views_of(arguments.tensors)
        aliases = find_aliases(views, cast(Traced, contract))  # it looks only at `tensors` and `written`
        for name in views:
            if (root := contract.same_as.get(name)) and aliases.get(name) != root:
                raise refuse(f"{name} and {root} were one view when the kernel was saved, so they must be one now")
            if not root and name in aliases:
                raise refuse(
                    f"{name} and {aliases[name]} are one view, but were apart when the kernel was saved; clone one, or"
                    " save it from a call that updates in place"
                )
        return arguments


def _input(parameter: Parameter, value: Any) -> Any:
    """A tensor is copied if IREE cannot take it as it lies."""
    if parameter.kind != "memory":
        return float(value) if parameter.dtype == f32 else int(value)
    if value.is_contiguous() and value.data_ptr() % BUFFER_ALIGNMENT == 0:
        return value
    return value.detach().clone(memory_format=torch.contiguous_format)
