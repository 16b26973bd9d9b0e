"""A few queries on many keys, under a mask or a bias."""

import pytest
import torch
from accuracy import check
from attention_support import check_gradients, on, operands, plain_attention
from shipped import launches
from support import frozen, normal

import wavegen as wg
from wavegen.functional import attention
from wavegen.simulator import active_simulation

KEYS = 520


def padding():
    return (torch.arange(KEYS) >= torch.tensor([[300], [KEYS]]))[:, None, None]  # the second has no key at all


CASES = {
    "padding": lambda: (1, padding(), None, {"causal": True}),
    "frozen, with a bias for each head": lambda: (1, padding(), normal(4, 1, KEYS), {}),
    "both for each key head": lambda: (1, torch.rand(2, 2, 1, KEYS) < 0.5, normal(2, 1, KEYS), {}),
    "a mask for each head": lambda: (1, torch.rand(4, 1, KEYS) < 0.5, None, {}),
    "a window": lambda: (1, padding(), None, {"window": (100, 0)}),
    "three queries": lambda: (3, padding(), None, {"causal": True}),
}


@on("sm_90a")
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.sweep] * (case != "padding")) for case in CASES]
)
def test_results(machine, case):
    queries, mask, bias, options = CASES[case]()
    q, k, v = operands(queries, KEYS, 32, batch=2, heads=4, kv_heads=2)
    if machine.simulated:
        active_simulation().multiprocessors = 32
    mask = (frozen if "frozen" in case else torch.clone)(mask.to(machine.device))

    def under_mask(function):
        return lambda q, k, v, bias: function(q, k, v, mask, bias, return_lse=True, **options)

    check(machine.device, under_mask(attention), under_mask(plain_attention), q, k, v, bias)


@pytest.mark.sweep
@on("sm_90a")
def test_gradients(machine):
    check_gradients(machine.device, *operands(1, KEYS, 32, batch=2, heads=4, kv_heads=2), padding(), normal(4, 1, KEYS))


def test_a_padded_batch_loads_each_key_once_and_fills_the_device():
    q, cache = (torch.empty(8, *shape, 128, dtype=torch.bfloat16) for shape in ((32, 1), (8, 8192)))
    with wg.simulate("sm_90a") as simulation:
        simulation.multiprocessors = 132
        kernel, args, flags = launches(lambda: attention(q, cache, cache, torch.ones(8, 1, 1, 8192, dtype=bool)))[-1]
        assert args[0].shape == (8, 8, 1, 4, 128)
        assert kernel.compile(*args, **flags).schedule.splits >= 2
