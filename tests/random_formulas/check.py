"""Runs one function on one machine, and compares every element of its results and gradients with the eager ones."""

import math
import re
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import wavegen as wg
from wavegen.language.kernel import Kernel
from wavegen.planning import Limits

from .case import namespace
from .eager import Eager
from .interpreting import launch
from .named import DTYPES, SHAKES, Run

_SHAKEN_RUNS = 6
_MARGIN = 8


class Expected(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor  # infinite where the element is open


def _gradients(case, results, tensors):
    leaves = {name: x for name, x in tensors.items() if x.requires_grad}
    tracked = [x for at, x in enumerate(results) if x.requires_grad and at != case.unused]
    upstream = [((torch.arange(x.numel()) * 5 % 7 - 2.5) / 2).view(x.shape).to(x) for x in tracked]
    found = torch.autograd.grad(tracked, [*leaves.values()], upstream, allow_unused=True) if tracked else ()
    zeros = {name: torch.zeros_like(x) for name, x in leaves.items()}
    return zeros | {name: x for name, x in zip(leaves, found) if x is not None}


def _evaluated(case, shake):
    dtypes = {x.dtype for x in case.tensors.values()} | set(re.findall(r"wg\.(\w+)", case.source))
    dtypes |= {"bf16"} if "f8e5m2" in dtypes else set()
    run = Run(case.sizes, shake, next((dtype for dtype in ("bf16", "f16") if dtype in dtypes), "f32"))
    tensors = {name: tensor.stored(tensor.elements(case.sizes)) for name, tensor in case.tensors.items()}
    for name, tensor in tensors.items():
        tensor.data.requires_grad_(case.tensors[name].needs_gradient)
    names = namespace(Eager(run)) | tensors | case.scalars
    exec("\n".join(case.lines), names)
    values = [(names[name].to(dtype), dims) for name, dims, dtype in case.results]
    results = [value.data.permute([value.dims.index(dim) for dim in dims]) for value, dims in values]
    gradients = _gradients(case, results, {name: tensor.data for name, tensor in tensors.items()})
    return run, {f"result {at}": x.detach() for at, x in enumerate(results)}, gradients


def _expected(exact, shaken, floor):
    if not exact.is_floating_point():
        return Expected(exact, torch.zeros(exact.shape))
    moves = torch.stack(
        [torch.where(_same(x, exact), 0, (x - exact).abs().nan_to_num(math.inf, math.inf)) for x in shaken]
    )
    size = exact.abs().nan_to_num(0, 0)
    usual = size.flatten().quantile(0.9, interpolation="lower") if size.numel() else 0
    return Expected(exact, _MARGIN * moves.amax(0) + floor * (size + usual) + 1e-30)


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def expectation(case):
    """What each result and each gradient must hold, or None if rounding decides a comparison or a ranking."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        runs, results, gradients = zip(*(_evaluated(case, shake) for shake in range(1 + _SHAKEN_RUNS)))

    def agree(kind):
        return all(a.equal(b) for run in runs[1:] for a, b in zip(vars(runs[0])[kind], vars(run)[kind]))

    if not agree("choices"):
        return None
    floor = 4 * SHAKES[runs[0].coarsest]
    expected = {name: _expected(x, [each[name] for each in results[1:]], floor) for name, x in results[0].items()}
    is_plain = all(tensor.outlier is None or tensor.outlier < math.inf for tensor in case.tensors.values())
    if agree("kinks") and is_plain and all(run.is_finite for run in runs):
        for name, x in gradients[0].items():
            value, error = _expected(x, [each[name] for each in gradients[1:]], floor)
            # Sums that cancel may be rounded apart.
            error = error + floor * ((runs[0].coarsest != "f32") | (value.abs() < 1e-12))
            expected[name] = Expected(value, torch.where(value.isfinite(), error, math.inf))
    return expected


def settings_of(case):
    stack = ExitStack()
    for name, value in case.settings.items():
        stack.enter_context(mock.patch(f"wavegen.{name}", partial(Limits, *value) if "Limits" in name else value))
    return stack


def check(case, expected, machine):
    """Raises on any fault. A function is never refused."""
    device = "cuda" if machine == "gpu" else "cpu"
    tensors = {
        name: tensor.elements(case.sizes).to(device).requires_grad_(tensor.needs_gradient)
        for name, tensor in case.tensors.items()
    }
    with settings_of(case) as stack:
        if machine == "traced":  # under a simulation, no call is recorded for later ones
            stack.enter_context(mock.patch.object(Kernel, "__call__", launch))
        if machine not in ("cpu", "gpu"):
            simulation = stack.enter_context(wg.simulate("sm_80" if machine == "traced" else machine))
            if len(case.source) % 2:  # the compiler then chooses the small tiles of a real card
                simulation.multiprocessors = simulation.target.multiprocessors
        results = case.function(wg)(**tensors, **case.scalars)
        assert [x.dtype for x in results] == [DTYPES[dtype] for _, _, dtype in case.results]
        actual = {f"result {at}": x for at, x in enumerate(results)} | _gradients(case, results, tensors)
    for name, (value, error) in expected.items():
        _compare(name if name.startswith("result") else f"the gradient of {name}", actual[name], value, error)
    return True


def _compare(what, actual, value, error):
    assert actual.shape == value.shape, f"{what} has the shape {actual.shape}, not {value.shape}"
    if actual.is_floating_point():
        limits = torch.finfo(actual.dtype)
        error = torch.where(value.isfinite() & (value.abs() + error > limits.max), math.inf, error)
        error = error + limits.tiny * limits.eps
    actual, value = actual.detach().cpu().double(), value.double()
    right = _same(actual, value) | ((actual - value).abs() <= error) | error.isinf()
    if not right.all():
        first = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: {int((~right).sum())} of {right.numel()} elements are wrong; at {first} it holds"
            f" {actual[first]}, not {value[first]} within {error[first]}"
        )
