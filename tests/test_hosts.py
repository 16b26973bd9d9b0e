"""Code for a host other than this one, by cross-compiling."""

import platform
import re

import pytest
import torch

import wavegen as wg
from wavegen.codegen import build
from wavegen.runtime.saving import specialising

(N,) = wg.dims("N")


@wg.kernel(grid={N: 64})
def functions(x: wg.Memory[N], y: wg.Memory[N]):
    value = wg.read(x)
    wg.write(wg.exp(value) + wg.log(value) + wg.sin(value) + wg.tanh(value) + wg.erf(value) + value**value, y)


@pytest.mark.parametrize(
    ("machine", "reset", "call"), [("aarch64", r"msr\s+FPCR, xzr", r"\bblr?\s"), ("x86_64", "ldmxcsr", r"\bcallq?\s")]
)
def test_a_kernel_keeps_subnormals_and_calls_no_stub(machine, reset, call, monkeypatch, tmp_path):
    """A saved kernel is for a generic CPU, so any host can compile it."""
    listings = []
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(
        specialising,
        "compile_standalone",
        lambda program, target, _: listings.append(build(program, target, "saved")) or b"",
    )
    functions.compile(torch.ones(64), torch.ones(64)).save(tmp_path / "kernel.vmfb")
    (binary,) = listings
    assert len(re.findall(reset, binary.asm)) == 1 and not re.search(call, binary.asm)
