"""Trains a small model whose attention no library has. Its kernels and its gradients come from the formula.

The attention prefers keys at a certain distance, which each head learns, and may abstain by weighing a sink. The model
has no positional embedding. It must name the token that came `LAG` places earlier, so it has to find that distance.
"""

import math

import torch

import wavegen as wg

BATCH, LENGTH, WIDTH, VOCABULARY = 8, 96, 32, 16
HEADS, HEAD_DIM = 2, 16
LAG = 7
STEPS = 120

B, H, M, N, D = wg.dims("B H M N D")
Queries, Keys, PerHead = wg.Memory[B, H, M, D], wg.Memory[B, H, N, D], wg.Memory[H]


@wg.function
def focused_attention(q: Queries, k: Keys, v: Keys, focus: PerHead, sharpness: PerHead, sink: PerHead) -> Queries:
    distance = wg.index(M) - wg.index(N)
    miss = (distance - wg.read(focus)) * wg.read(sharpness)
    s = wg.mma(wg.read(q), wg.read(k), dim=D) * HEAD_DIM**-0.5 - 2 * wg.log1p(miss * miss)
    s = wg.where(distance >= 0, s, -math.inf)
    peak = wg.max(s, wg.read(sink), dim=N)
    weights = wg.exp(s - peak)
    p = weights / (wg.sum(weights, dim=N) + wg.exp(wg.read(sink) - peak))
    return wg.mma(p.to(v.dtype), wg.read(v), dim=N).to(q.dtype)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * HEADS * HEAD_DIM)
        self.output = torch.nn.Linear(HEADS * HEAD_DIM, VOCABULARY)
        self.focus = torch.nn.Parameter(torch.linspace(3, 12, HEADS))
        self.log_sharpness = torch.nn.Parameter(torch.full([HEADS], -1.5))
        self.sink = torch.nn.Parameter(torch.full([HEADS], -2.0))

    def forward(self, tokens):
        q, k, v = self.qkv(self.embedding(tokens)).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        mixed = focused_attention(q, k, v, self.focus, self.log_sharpness.exp(), self.sink)
        return self.output(mixed.transpose(1, 2).flatten(2))


def train(device):
    """Yields each step's loss, and the distances that the heads then prefer."""
    model = Model().to(device)
    positional = [model.focus, model.log_sharpness, model.sink]
    layers = [parameter for layer in model.children() for parameter in layer.parameters()]
    optimizer = torch.optim.Adam([{"params": layers}, {"params": positional, "lr": 0.1}], lr=0.005)
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device)
        loss = torch.nn.functional.cross_entropy(model(tokens)[:, LAG:].mT, tokens[:, :-LAG])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item(), model.focus.tolist()


def main():
    torch.manual_seed(0)
    for step, (loss, distances) in enumerate(train("cuda" if torch.cuda.is_available() else "cpu"), start=1):
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}: loss {loss:.4f}, and the heads look", *(f"{x:.1f}" for x in distances), "back")


if __name__ == "__main__":
    main()
