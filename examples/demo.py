"""Attention as its formula, checked against torch with its gradients. It leaves each stage's text in a folder."""

import argparse
import math
from pathlib import Path

import torch

import wavegen as wg

B, H, M, N, D, E = wg.dims("B H M N D E")


@wg.function
def attention(
    q: wg.Memory[B, H, M, D], k: wg.Memory[B, H, N, D], v: wg.Memory[B, H, N, E], scale: float
) -> wg.Memory[B, H, M, E]:
    s = wg.mma(wg.read(q), wg.read(k), dim=D) * scale
    p = wg.softmax(wg.where(wg.index(N) <= wg.index(M), s, -math.inf), dim=N)
    return wg.mma(p.to(v.dtype), wg.read(v), dim=N).to(q.dtype)


def save_stages(planned, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "attention.formula").write_text(planned.formula)
    (folder / "attention.plan").write_text(str(planned))
    kernels = {f"attention_backward_{place}": kernel for place, kernel in enumerate(planned.backward_kernels)}
    (kernels["attention"],) = planned.kernels
    for name, kernel in kernels.items():
        for stage in ("graph", "scheduled", "expanded", "mlir", "asm"):
            (folder / f"{name}.{stage}").write_text(getattr(kernel, stage))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build"))
    folder = parser.parse_args().folder

    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    inputs = [torch.randn(2, 4, 1000, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    scale, upstream = 64**-0.5, torch.randn_like(inputs[0])
    ours = attention(*inputs, scale)
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in inputs), is_causal=True)
    actual, expected = (
        torch.stack([x.double() for x in (out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype)))]).detach()
        for out in (ours, exact)
    )
    tolerance = 3e-2 if device == "cuda" else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    error = (actual - expected).abs().max()
    print(f"Causal attention on {device} matches torch, gradients included: the largest error is {error:.1e}")
    print("Its plan and its MLIR are in", save_stages(attention.compile(*inputs, scale), folder / device))

    meta = torch.empty(4, 16, 4096, 128, device="meta", dtype=torch.bfloat16, requires_grad=True)
    hopper = attention.compile(meta, meta, meta, scale, target="sm_90a")
    print(f"\nThe same formula for Hopper is in {save_stages(hopper, folder / 'sm_90a')}. Its plan:\n\n{hopper}")


if __name__ == "__main__":
    main()
