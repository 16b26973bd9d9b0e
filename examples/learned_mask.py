"""Trains an attention layer that learns which few keys to look at.

A few tokens of each sequence carry a mark. Every position must give the mean of the marked tokens so far, but may
attend to only `KEEP` keys. The mask has no gradient: the importance learns through the bias of the keys that are kept.
"""

import torch

from wavegen.functional import attention, prepare_dynamic_mask

BATCH, LENGTH, WIDTH = 4, 128, 16
HEADS, HEAD_DIM = 2, 32
MARKED, KEEP = 4, 8
STEPS = 150


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 3 * HEADS * HEAD_DIM)
        self.importance = torch.nn.Linear(WIDTH, HEADS)
        self.output = torch.nn.Linear(HEADS * HEAD_DIM, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).bfloat16().unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        earlier = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).tril()
        mask, bias = prepare_dynamic_mask(self.importance(x).mT.contiguous(), KEEP, earlier)
        return self.output(attention(q, k, v, mask, bias).transpose(1, 2).flatten(2).float()), mask


def batch(device):
    """Tokens whose first feature is the mark, what each position must give, and which tokens are marked."""
    order = torch.rand(BATCH, LENGTH, device=device)
    order[:, 0] = -1  # so that every position has a marked token before it
    marked = order.argsort().argsort() < MARKED
    x = torch.randn(BATCH, LENGTH, WIDTH, device=device)
    x[..., 0] = 4 * marked
    return x, (x * marked[..., None]).cumsum(1) / marked.cumsum(1)[..., None], marked


def train(device):
    """Yields each step's loss, and the share of the marked tokens that the last position keeps."""
    layer = Layer().to(device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
    for _ in range(STEPS):
        x, target, marked = batch(device)
        prediction, mask = layer(x)
        loss = torch.nn.functional.mse_loss(prediction, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item(), (mask[:, :, -1] & marked[:, None]).sum().item() / (BATCH * HEADS * MARKED)


def main():
    torch.manual_seed(0)
    for step, (loss, found) in enumerate(train("cuda" if torch.cuda.is_available() else "cpu"), start=1):
        if step == 1 or step % 25 == 0:
            print(f"step {step:3}: loss {loss:.4f}, and {found:.0%} of the marked tokens are kept")


if __name__ == "__main__":
    main()
