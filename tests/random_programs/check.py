"""Runs one program on one machine, and compares every element of its memory with the eager result."""

from contextlib import nullcontext

import numpy as np
import torch

import wavegen as wg
from wavegen.ir import ScheduleError

from .bounded import IllConditioned
from .eager import as_array, evaluate

SIMULATED = ("sm_90a", "sm_80", "gfx942")
MACHINES = ("cpu", *SIMULATED)


def expectation(program):
    """What each tensor must hold afterwards, or None if the language leaves that open."""
    try:
        expected = evaluate(program.source, program.arguments(program.buffers()))
    except IllConditioned:
        return None
    return expected if all(np.isfinite(tensor.error).all() for tensor in expected.values()) else None


def check(program, expected, machine):
    """Whether the program ran; it does not if the machine refuses each of its schedules. Raises on any fault."""
    before = program.buffers()
    for schedule in program.schedules:
        buffers = {name: _copied(buffer, "cuda" if machine == "gpu" else "cpu") for name, buffer in before.items()}
        arguments = program.arguments(buffers)
        masks = {name: _block_mask(arguments[name]) for name, tensor in program.tensors.items() if tensor.block_mask}
        try:
            with wg.simulate(machine) if machine in SIMULATED else nullcontext() as simulation:
                if simulation and len(program.source) % 2:  # the compiler then chooses the small tiles of a real card
                    simulation.multiprocessors = simulation.target.multiprocessors
                program.kernel(schedule)(**arguments | masks)
        except ScheduleError:
            continue
        except wg.Error as error:
            if "wg.sparse_mma does not run on gfx942" in str(error):
                return False
            raise
        for name, tensor in program.tensors.items():
            after = _copied(buffers[name], "cpu")
            _compare(f"{name} under configure({schedule})", tensor, before[name], after, expected[name])
        return True
    return False


def _block_mask(tensor):
    """Half of them are frozen."""
    return wg.BlockMask(tensor).frozen() if sum(tensor.shape) % 2 else wg.BlockMask(tensor)


def _copied(buffer, device):
    """As bytes, since torch would turn the guards of a bool tensor into ones."""
    return buffer.view(torch.uint8).to(device, copy=True).view(buffer.dtype)


def _compare(what, tensor, before, after, expected):
    actual = as_array(tensor.view(after.view(torch.uint8) if tensor.dtype == "bool" else after))
    right = actual == expected.value
    if actual.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            right |= (np.abs(actual - expected.value) <= expected.error) | (np.isnan(actual) & np.isnan(expected.value))
    if not right.all():
        first = tuple(map(int, np.argwhere(~right)[0]))
        raise AssertionError(
            f"{what}: {np.sum(~right)} of {right.size} elements are wrong; at {first} it holds {actual[first]},"
            f" not {expected.value[first]} within {expected.error[first]}"
        )
    changed = (before.view(torch.uint8) != after.view(torch.uint8)).view(len(before), -1).any(dim=1)
    changed[tensor.view(torch.arange(len(before)))] = False
    assert not changed.any(), f"{what}: {int(changed.sum())} elements outside the tensor have changed"
