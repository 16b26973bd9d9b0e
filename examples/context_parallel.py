"""Causal attention on a sequence that is split over ranks: `torchrun --nproc-per-node 2 context_parallel.py`.

Each rank keeps its queries, while the blocks of keys and values travel round a ring. Attention on one block gives an
output and a log-sum-exp, which says how much that output weighs among the others.
"""

import os

import torch
import torch.distributed as dist

from wavegen.functional import attention


def _shifted(x, step):
    """What the rank `step` places before this one holds."""
    rank, ranks, x = dist.get_rank(), dist.get_world_size(), x.contiguous()
    received = torch.empty_like(x)
    send = dist.P2POp(dist.isend, x, (rank + step) % ranks)
    receive = dist.P2POp(dist.irecv, received, (rank - step) % ranks)
    for request in dist.batch_isend_irecv([send, receive]):
        request.wait()
    return received


class PassOn(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return _shifted(x, 1)

    @staticmethod
    def backward(context, gradient):
        return _shifted(gradient, -1)


def merged(out, lse, other_out, other_lse):
    """The attention on both parts' keys. In `lse`, every row has seen a key."""
    share = torch.sigmoid(other_lse - lse)[..., None]
    return torch.lerp(out, other_out.float(), share), lse - torch.nn.functional.logsigmoid(lse - other_lse)


def ring_attention(q, k, v):
    """Rank r holds the r-th of equal parts of the sequence."""
    out, lse = attention(q, k, v, causal=True, return_lse=True)
    out, block = out.float(), torch.stack([k, v])
    for step in range(1, dist.get_world_size()):
        block = PassOn.apply(block)
        # A block from the future counts as empty. It stays in the graph, since all ranks must pass its gradient on.
        seen = block if step <= dist.get_rank() else block[..., :0, :]
        out, lse = merged(out, lse, *attention(q, *seen, return_lse=True))
    return out.to(q.dtype)


def compare(device):
    """Checks this rank's output and gradients against attention on the whole sequence."""
    torch.manual_seed(0)
    dtype, rank, ranks = torch.float32 if device == "cpu" else torch.float16, dist.get_rank(), dist.get_world_size()
    *whole, d_out = (torch.randn(2, 4, 96 * ranks, 32).to(device, dtype).requires_grad_() for _ in range(4))
    expected = torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True)

    own = [x.detach().chunk(ranks, dim=2)[rank].requires_grad_() for x in whole]
    out = ring_attention(*own)
    actual = out, *torch.autograd.grad(out, own, d_out.chunk(ranks, dim=2)[rank])
    for part, full in zip(actual, (expected, *torch.autograd.grad(expected, whole, d_out))):
        torch.testing.assert_close(part, full.chunk(ranks, dim=2)[rank], rtol=0, atol=1e-4 if device == "cpu" else 1e-2)


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    compare("cuda" if on_gpus else "cpu")
    print(f"rank {dist.get_rank()}: the output and the gradients match torch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
