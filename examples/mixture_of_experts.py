"""A whole mixture-of-experts layer, from the router to the weighted sum, checked against torch.

A *pair* is a token with one of the experts that it chose, and has the number `token * top + choice`. The router puts
each pair in its expert's queue. The queues are cut into *blocks*, each of which takes one expert's weights. No token is
dropped, and the host reads nothing back: it launches as many blocks as there can be, and those left over do no product.
"""

import torch

import wavegen as wg

Token, Choice, Pair, Expert, Slot, Block, M, D, F = wg.dims("Token Choice Pair Expert Slot Block M D F")

BLOCK = 128


@wg.kernel(grid={Token: 64}, loop={D: 64})
def route(
    x: wg.Memory[Token, D],
    router: wg.Memory[Expert, D],
    shares: wg.Memory[Token, Choice],
    counts: wg.Memory[Expert, wg.i32],
    queues: wg.Memory[Expert, Slot, wg.i32],
):
    @wg.iterate(D, init=0.0)
    def logits(acc):
        return wg.mma(wg.read(x), wg.read(router), acc)

    best, experts = wg.topk(logits, dim=Expert, into=Choice)
    weights = wg.exp(best - wg.max(best, dim=Choice))
    wg.write(weights / wg.sum(weights, dim=Choice), shares)
    slots = wg.atomic_add(1, counts, at={Expert: experts})
    wg.write(wg.index(Token) * wg.size(Choice) + wg.index(Choice), queues, at={Expert: experts, Slot: slots})


@wg.kernel(grid={Block: 1})
def cut_into_blocks(
    counts: wg.Memory[Expert, wg.i32],
    queues: wg.Memory[Expert, Slot, wg.i32],
    experts: wg.Memory[Block, wg.i32],
    pairs: wg.Memory[Block, M, wg.i32],
):
    """Each block's expert and pairs. A row without a pair gets -1, and a block left over an expert past the last."""
    blocks = (wg.read(counts) + BLOCK - 1) // BLOCK
    is_before = wg.cumsum(blocks, dim=Expert) <= wg.index(Block)
    expert = wg.sum(is_before, dim=Expert)
    slots = (wg.index(Block) - wg.sum(wg.where(is_before, blocks, 0), dim=Expert)) * BLOCK + wg.index(M)
    queued = wg.read(queues, at={Expert: expert, Slot: slots})
    wg.write(expert, experts)
    wg.write(wg.where(slots < wg.read(counts, at={Expert: expert}), queued, -1), pairs)


@wg.kernel(grid={Block: 1, M: BLOCK, F: 128}, loop={D: 64})
def gathered_swiglu(
    x: wg.Memory[Token, D],
    gate: wg.Memory[Expert, F, D],
    up: wg.Memory[Expert, F, D],
    experts: wg.Memory[Block, wg.i32],
    pairs: wg.Memory[Block, M, wg.i32],
    hidden: wg.Memory[Block, M, F],
    *,
    top,
):
    tokens, expert = wg.read(pairs) // top, wg.read(experts)

    @wg.iterate(D, init=(0.0, 0.0), where=expert < wg.size(Expert))
    def products(gated, lifted):
        rows, at = wg.read(x, at={Token: tokens}), {Expert: expert}
        return wg.mma(rows, wg.read(gate, at=at), gated), wg.mma(rows, wg.read(up, at=at), lifted)

    gated, lifted = products
    wg.write(gated * wg.sigmoid(gated) * lifted, hidden)


@wg.kernel(grid={Block: 1, M: BLOCK, D: 256}, loop={F: 64})
def project_down(
    hidden: wg.Memory[Block, M, F],
    down: wg.Memory[Expert, D, F],
    experts: wg.Memory[Block, wg.i32],
    pairs: wg.Memory[Block, M, wg.i32],
    parts: wg.Memory[Pair, D],
):
    expert = wg.read(experts)

    @wg.iterate(F, init=0.0, where=expert < wg.size(Expert))
    def product(acc):
        return wg.mma(wg.read(hidden), wg.read(down, at={Expert: expert}), acc)

    wg.write(product, parts, at={Pair: wg.read(pairs)})


@wg.kernel(grid={Token: 1, D: 1024}, loop={Choice: 1})
def mix(parts: wg.Memory[Token, Choice, D], shares: wg.Memory[Token, Choice], out: wg.Memory[Token, D]):
    """In a fixed order, so the result does not depend on which slot a pair got."""

    @wg.iterate(Choice, init=0.0)
    def total(acc):
        return acc + wg.read(parts) * wg.read(shares)

    wg.write(total, out)


# A block is one tile high, so it has no neighbour to share its weights with. The blocks left over come last, so equal
# shares are fair, and a persistent workgroup loads its next tile while it writes this one.
gathered_swiglu, project_down = (each.configure(cluster=1, persistent=True) for each in (gathered_swiglu, project_down))


def mixture_of_experts(x, router, gate, up, down, top):
    """Each token takes its `top` best experts, weighted by the softmax of their logits."""
    (tokens, width), (count, inner, _) = x.shape, gate.shape
    blocks, integers = tokens * top // BLOCK + count, {"dtype": torch.int32, "device": x.device}
    counts, queues = torch.zeros(count, **integers), torch.empty(count, tokens, **integers)
    experts, pairs = torch.empty(blocks, **integers), torch.empty(blocks, BLOCK, **integers)
    route(x, router, shares := x.new_empty(tokens, top, dtype=torch.float32), counts, queues)
    cut_into_blocks(counts, queues, experts, pairs)
    gathered_swiglu(x, gate, up, experts, pairs, hidden := x.new_empty(blocks, BLOCK, inner), top=top)
    project_down(hidden, down, experts, pairs, parts := x.new_empty(tokens * top, width))
    mix(parts.view(tokens, top, width), shares, out := torch.empty_like(x))
    return out


def reference(x, router, gate, up, down, top):
    best, chosen = (part[:, :top] for part in (x.double() @ router.double().T).sort(descending=True, stable=True))
    parts = x.new_zeros(len(x), top, x.shape[1])
    for expert in range(len(router)):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        hidden = torch.nn.functional.silu(x[tokens] @ gate[expert].T) * (x[tokens] @ up[expert].T)
        parts[tokens, choices] = hidden @ down[expert].T
    return (parts * best.softmax(1)[..., None]).sum(1).to(x.dtype)


def random_layer(tokens, experts, width, inner, device, dtype):
    """The tokens and the weights. The logits are exact in f32, so that no rounding decides between two experts."""

    def normal(*shape):
        return torch.randn(shape, device=device).mul_(shape[-1] ** -0.5)

    x, router = torch.randn(tokens, width, device=device), normal(experts, width)
    weights = normal(experts, inner, width), normal(experts, inner, width), normal(experts, width, inner)
    return [tensor.to(dtype) for tensor in ((x * 256).round() / 256, (router * 512).round() / 512, *weights)]


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    layer = random_layer(600, 8, 256, 96, device, dtype)
    out, expected = mixture_of_experts(*layer, top=2), reference(*(x.double() for x in layer), top=2)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=3e-2 if device == "cuda" else 1e-4)
    print(f"mixture_of_experts on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
