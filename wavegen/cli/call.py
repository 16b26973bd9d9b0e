"""Makes up a call of a kernel or a function, on meta tensors, from the command's options."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

import wavegen as wg
from wavegen.functions.compiled import CompiledFunction
from wavegen.functions.function import Function
from wavegen.ir import DTYPES, DType, Error, bf16, boolean, f32
from wavegen.ir.divided import divided_size, undivided
from wavegen.ir.source import Parameter
from wavegen.language.kernel import Kernel
from wavegen.runtime.calling.arguments import Arguments, check_arguments
from wavegen.runtime.calling.variant import Variant
from wavegen.runtime.launching.devices import target_for
from wavegen.targets import TARGETS, find_target

from .loading import find_kernel, users_code

_TILED_SIZE, _UNIT_SIZE, _WHOLE_SIZE = 1024, 8, 64
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: Arguments
    constants: dict[str, Any]
    variants: list[Variant]  # a kernel's own, or those derived from a function that the options ask for
    planned: CompiledFunction | None = None


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="KERNEL", help="file.py:name or module:name; a lone kernel needs no name")
    parser.add_argument("-t", "--target", help=f"{', '.join(TARGETS)} (default: this machine's)")
    group = parser.add_argument_group("the call", "Each option may be repeated, and all but --set take lists.")
    sizes = f"{_TILED_SIZE} if tiled, {_UNIT_SIZE} with a tile of 1, {_WHOLE_SIZE} if held whole"
    for option, example, text in (
        ("--size", "M=512,D=128", f"sizes of dims (default: {sizes})"),
        ("--dtype", "f16,out=f32", "of all tensors, or of one (default: bf16, and f32 for the CPU)"),
        ("--set", "causal=True", "a constant or a scalar, as a Python expression in the kernel's module"),
        ("--without", "bias", "tensors to pass as None; --dtype brings in one that is None by default"),
        ("--transpose", "b", "tensors whose last two axes are swapped in memory"),
        ("--block-mask", "mask", "tensors to pass as wg.BlockMask"),
        ("--grid", "M=128,N=None", "tiles of grid dims; the compiler chooses one that is None"),
        ("--loop", "K=64", "tiles of loop dims"),
        ("--configure", "stages=2", "other options of kernel.configure"),
        ("--grad", "q,k", "of a wg.function: tensors that require a gradient, which adds the backward pass"),
        ("--only", "attention_backward", "of a wg.function: the derived kernels to look at (default: all)"),
    ):
        group.add_argument(option, metavar=example, help=text, action="append", default=[])


def make_call(options: argparse.Namespace) -> Call:
    here = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    target = target_for(here) if options.target is None else find_target(options.target)
    found, module = find_kernel(options.kernel)
    kernel = _scheduled(found, options)
    parameters = kernel._parameters
    declared = inspect.signature(kernel._function).parameters
    tensors = _tensors(kernel, options, f32 if target.serial else bf16)
    sizes = _sizes(kernel, options)
    given = _pairs("--set", options.set)
    not_set = {each.name for each in parameters.positional if each.kind != "scalar"}
    _check_names("--set", given, [name for name in declared if name not in not_set], "constant or scalar")
    values = {name: _value(declared[name], text, vars(module)) for name, text in given.items()}

    args: list[Any] = []
    for each in parameters.positional:
        if each.kind == "scalar":
            args.append(values.pop(each.name, True if each.dtype == boolean else 1))
        else:
            args.append(sizes[each.dims[0]] if each.kind == "size" else _stand_in(each, tensors, sizes, options))
    for name in parameters._constants:
        if declared[name].default is inspect.Parameter.empty and name not in values:
            raise Error(f"the constant {name} has no default; give it one with --set {name}=VALUE")
    arguments, constants = check_arguments(parameters.positional, args), parameters.constants(values)
    with users_code():
        if isinstance(kernel, Function):
            planned = kernel.compile(*args, target=target, **constants)
            return Call(kernel._function, arguments, constants, _derived(planned, options), planned)
        kernel._trace(arguments, constants)
    return Call(kernel._function, arguments, constants, [kernel._specialised(arguments, constants, target)])


def _derived(planned: CompiledFunction, options: argparse.Namespace) -> list[Variant]:
    variants = [each._variant for each in (*planned.kernels, *planned.backward_kernels)]
    names, wanted = [each.traced.graph.name for each in variants], _items(options.only)
    _check_names("--only", wanted, names, "derived kernel")
    return [each for name, each in zip(names, variants) if name in wanted or not wanted]


def _scheduled(found: Kernel | Callable[..., Any], options: argparse.Namespace) -> Kernel | Function:
    is_function = isinstance(found, Function)
    for option in ("grid", "loop", "configure") if is_function else ("grad", "only"):
        if getattr(options, option):
            raise Error(
                f"--{option} is for {'a kernel, and not for a wg.function' if is_function else 'a wg.function'}"
            )
    if isinstance(found, Function):
        return found
    kernel = found if isinstance(found, Kernel) else wg.kernel(found)
    tiles = {"grid": _tiles("--grid", options.grid), "loop": _tiles("--loop", options.loop)}
    for option, counts in tiles.items():
        _check_names(f"--{option}", counts, _dims(kernel), "dim")
    grid, loop = ({wg.dims(dim)[0]: tile for dim, tile in counts.items()} for counts in tiles.values())
    if not isinstance(found, Kernel):
        if not (grid or loop):
            dims = ", ".join(_dims(kernel))
            raise Error(f"{found.__name__} is a plain function; give tiles among {dims} with --grid and --loop")
        kernel, grid, loop = wg.kernel(found, grid=grid, loop=loop), {}, {}
    settings: dict[str, Any] = {}
    for name, text in _pairs("--configure", _items(options.configure)).items():
        if name in tiles:
            raise Error(f"give tiles with --{name}, and not with --configure")
        settings[name] = int(text) if text.isdecimal() else _WORDS.get(text.lower(), text)
    return kernel.configure(grid=grid, loop=loop, **settings)


def _dims(kernel: Kernel | Function) -> list[str]:
    return list(dict.fromkeys(undivided(dim) for each in kernel._parameters.positional for dim in each.dims))


def _sizes(kernel: Kernel | Function, options: argparse.Namespace) -> dict[str, int]:
    given = _counts("--size", options.size)
    _check_names("--size", given, _dims(kernel), "dim")
    if isinstance(kernel, Function):  # it has no tiles, so a dim's size follows from the axes that it is on
        shapes = [each.dims for each in kernel._parameters.positional if len(each.dims) > 1]
        last, before = ({undivided(dims[axis]) for dims in shapes} for axis in (-1, -2))
        batches = {undivided(dim) for dims in shapes for dim in dims[:-2]} - before
        guessed = dict.fromkeys(_dims(kernel), _TILED_SIZE) | dict.fromkeys(batches, _UNIT_SIZE)
        return guessed | dict.fromkeys(last - before, _WHOLE_SIZE) | given
    tiles = dict(kernel._schedule.grid + kernel._schedule.loop)
    tiled = {dim: _UNIT_SIZE if tile == 1 else _TILED_SIZE for dim, tile in tiles.items()}
    return dict.fromkeys(_dims(kernel), _WHOLE_SIZE) | tiled | given


def _tensors(kernel: Kernel | Function, options: argparse.Namespace, default: DType) -> dict[str, DType]:
    """The dtype of each tensor that is present."""
    memories = {each.name: each for each in kernel._parameters.positional if each.kind == "memory"}
    named = {}
    for item in _items(options.dtype):
        name, _, text = item.rpartition("=")
        named[name] = _dtype(text)
    default = named.pop("", default)
    for option in ("without", "transpose", "block_mask", "grad"):
        _check_names(f"--{option.replace('_', '-')}", _items(getattr(options, option)), memories, "tensor")
    _check_names("--dtype", named, memories, "tensor")
    named = dict.fromkeys(_items(options.block_mask), boolean) | named
    declared = inspect.signature(kernel._function).parameters
    return {
        name: named.get(name) or each.dtype or default
        for name, each in memories.items()
        if name not in _items(options.without) and (name in named or declared[name].default is not None)
    }


def _dtype(text: str) -> DType:
    for dtype in DTYPES.values():
        if text.removeprefix("torch.").removeprefix("wg.") in (dtype.name, dtype.torch_name):
            return dtype
    raise Error(f"--dtype: unknown dtype {text!r}; the dtypes are {', '.join(DTYPES)}")


def _stand_in(
    parameter: Parameter, dtypes: dict[str, DType], sizes: dict[str, int], options: argparse.Namespace
) -> torch.Tensor | wg.BlockMask | None:
    name = parameter.name
    if name not in dtypes:
        return None
    shape = [divided_size(dim, sizes[undivided(dim)]) for dim in parameter.dims]
    try:
        tensor = torch.empty(shape, dtype=getattr(torch, dtypes[name].torch_name), device="meta")
    except (RuntimeError, TypeError):
        raise Error(f"--size: {name} would have the shape {tuple(shape)}, too large for a tensor") from None
    if name in _items(options.transpose):
        if tensor.dim() < 2:
            raise Error(f"--transpose: {name} has fewer than two axes")
        tensor = tensor.mT.contiguous().mT
    if name in _items(options.grad):
        if not tensor.is_floating_point():
            raise Error(f"--grad: {name} is {dtypes[name]}, and only a float tensor has a gradient")
        tensor.requires_grad_()
    return wg.BlockMask(tensor) if name in _items(options.block_mask) else tensor


def _value(parameter: inspect.Parameter, text: str, names: dict[str, Any]) -> Any:
    """A word that the module does not define is a string, unless it can only be a slip: "Flase" would be true."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    numeric = isinstance(parameter.default, int | float) or any(
        parameter.annotation in (kind, kind.__name__) for kind in (bool, int, float)
    )
    if text.isidentifier() and text not in names and not numeric:
        return text
    try:
        return eval(text, {"wg": wg, "torch": torch, **names})
    except Exception as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise Error(f"--set: cannot evaluate {parameter.name}={text}: {reason}") from error


def _items(lists: list[str]) -> list[str]:
    return [item.strip() for text in lists for item in text.split(",")]


def _pairs(option: str, items: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for item in items:
        name, _, text = map(str.strip, item.partition("="))
        if not (name and text):
            raise Error(f"{option} takes NAME=VALUE, not {item!r}")
        pairs[name] = text
    return pairs


def _counts(option: str, lists: list[str]) -> dict[str, int]:
    pairs = _pairs(option, _items(lists))
    for name, text in pairs.items():
        if not text.isdecimal() or len(text) > 19:
            raise Error(f"{option}: {name} must be a whole number below 2**63, not {text!r}")
    return {name: int(text) for name, text in pairs.items()}


def _tiles(option: str, lists: list[str]) -> dict[str, int | None]:
    pairs = _pairs(option, _items(lists))
    given = _counts(option, [f"{name}={text}" for name, text in pairs.items() if text.lower() != "none"])
    return {name: given.get(name) for name in pairs}


def _check_names(option: str, given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            raise Error(f"{option}: the kernel has no {kind} {name!r}; it has {', '.join(known) or 'none'}")
