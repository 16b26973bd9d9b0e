"""What each of two gloo ranks runs for test_distributed.py. It prints the name of each check that passes."""

import sys
from datetime import timedelta

import pytest
import small_functions
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import wavegen as wg
from examples import context_parallel
from wavegen.functional import BlockMask, attention, softmax

QUERIES, KEYS, DIM = 20, 28, 32
WHOLE = Replicate()


def reference(q, k, v, mask, bias):
    k, v, mask, bias = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v, mask, bias))
    scores = (q @ k.mT * DIM**-0.5 + bias).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def inputs(batch, heads, groups, mask_shape, bias_shape):
    torch.manual_seed(0)
    q, k, v = torch.randn(batch, heads, QUERIES, DIM), *torch.randn(2, batch, groups, KEYS, DIM)
    return q, k, v, torch.rand(*mask_shape, QUERIES, KEYS) < 0.8, torch.randn(*bias_shape, QUERIES, KEYS)


def check(mesh, tensors, placements, function=attention, form=lambda mask: mask):
    """A placement of None leaves the mask plain."""
    given = [form(x) if place is None else distribute_tensor(x, mesh, [place]) for x, place in zip(tensors, placements)]
    exact = [x.double() if x.is_floating_point() else x for x in tensors]
    leaves, exact_leaves = ([each[place].requires_grad_() for place in (0, 1, 2, 4)] for each in (given, exact))
    with CommDebugMode() if function is attention else torch.enable_grad() as watch:
        results = function(*given, return_lse=True)
    assert all(each.placements == (placements[0],) for each in results)
    expected = reference(*(x if x.dim() == 4 else x[None] for x in exact))
    upstream = [torch.randn(x.shape) for x in expected]
    gradients = torch.autograd.grad(results, leaves, [distribute_tensor(x, mesh, placements[:1]) for x in upstream])
    expected = *expected, *torch.autograd.grad(expected, exact_leaves, [x.double() for x in upstream])
    for actual, wanted in zip((*results, *gradients), expected):
        torch.testing.assert_close(actual.full_tensor().double(), wanted, rtol=0, atol=2e-5)
    return watch and watch.get_total_counts()


def by_batch(mesh):
    assert check(mesh, inputs(4, 4, 2, (4, 1), (1, 4)), [*[Shard(0)] * 4, WHOLE]) == 0


def by_head(mesh):
    assert check(mesh, inputs(2, 8, 4, (1, 1), (4,)), [*[Shard(1)] * 3, None, Shard(0)], form=BlockMask) == 0
    for mask_heads in (1, 4):
        tensors = inputs(2, 8, 4, (1, mask_heads), (4,))
        check(mesh, tensors, [*[Shard(1)] * 3, None, Shard(0)], form=lambda mask: BlockMask(mask).frozen())
    qkv = inputs(2, 8, 4, (), ())[:3]
    for axis in (0, 1):  # each rank drops what one device would
        outs = []
        for given in (qkv, [distribute_tensor(x, mesh, [Shard(axis)]) for x in qkv]):
            torch.manual_seed(1)
            outs.append(attention(*given, dropout_p=0.5))
        torch.testing.assert_close(outs[1].full_tensor(), outs[0])


def one_key_head(mesh):
    assert check(mesh, inputs(2, 4, 1, (1, 4), (2, 1)), [Shard(1), WHOLE, WHOLE, None, WHOLE]) == 0


def uneven_parts(mesh):
    check(mesh, inputs(3, 3, 3, (3, 3), (3, 3)), [Shard(1)] * 5)
    check(mesh, inputs(1, 4, 2, (1, 1), (1, 4)), [*[Shard(0)] * 3, WHOLE, WHOLE])


def other_placements_follow_q(mesh):
    check(mesh, inputs(2, 4, 2, (2, 1), (1, 4)), [Shard(0), Shard(2), Shard(1), Shard(3), Shard(1)])


def compiled(mesh):
    function = torch.compile(attention, backend="aot_eager", fullgraph=True)
    check(mesh, inputs(4, 4, 2, (4, 1), (1, 4)), [*[Shard(0)] * 4, WHOLE], function)


def refusals(mesh):
    q, k, v, _, _ = inputs(2, 6, 3, (), ())
    for placement, complaint in ((Shard(1), "does not divide the 3 heads"), (Shard(2), "splits by batch or head")):
        with pytest.raises(wg.Error, match=complaint):
            attention(*(distribute_tensor(x, mesh, [placement]) for x in (q, k, v)))
    with pytest.raises(wg.Error, match="k must be a DTensor"):
        attention(distribute_tensor(q, mesh, [Partial()]), k, v)
    with pytest.raises(wg.Error, match="softmax takes no DTensor"):
        softmax(distribute_tensor(q, mesh, [Shard(0)]))


def ring(mesh):
    context_parallel.compare("cpu")


def sharded_function(mesh, function, placements, rows=10):
    """Gives the placements of the result and of the weight's gradient, and how many collectives the call took."""
    torch.manual_seed(0)
    plain, upstream = small_functions.leaves((rows, 8), 8), torch.randn(rows, 8)
    given = [distribute_tensor(x.detach(), mesh, [place]).requires_grad_() for x, place in zip(plain, placements)]
    with CommDebugMode() if function is small_functions.softmax else torch.enable_grad() as watch:
        result = function(*given)
    gradients = torch.autograd.grad(result, given, distribute_tensor(upstream, mesh, result.placements))
    expected = small_functions.exact_softmax(*plain)
    expected = expected, *torch.autograd.grad(expected, plain, upstream)
    torch.testing.assert_close([x.full_tensor() for x in (result, *gradients)], expected)
    return *result.placements, *gradients[1].placements, watch and watch.get_total_counts()


def functions(mesh):
    function = small_functions.softmax
    for rows in (10, 11, 1):
        assert sharded_function(mesh, function, [Shard(0), WHOLE], rows) == (Shard(0), Partial(), 0)
    assert sharded_function(mesh, function, [Shard(1), Shard(0)]) == (WHOLE, Shard(0), 2)
    in_graph = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert sharded_function(mesh, in_graph, [Shard(0), WHOLE])[0] == Shard(0)
    with pytest.raises(wg.Error, match="weight must be a DTensor, since x is one"):
        function(distribute_tensor(torch.ones(10, 8), mesh, [Shard(0)]), torch.ones(8))


CHECKS = {
    "main": (by_batch, compiled, refusals, functions),
    "others": (by_head, one_key_head, uneven_parts, other_placements_follow_q, ring),
}

if __name__ == "__main__":
    store = dist.FileStore(sys.argv[1], 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[2]), world_size=2, timeout=timedelta(minutes=3))
    mesh = init_device_mesh("cpu", (2,))
    for each in CHECKS[sys.argv[3]]:
        each(mesh)
        print(each.__name__, flush=True)
    dist.destroy_process_group()
