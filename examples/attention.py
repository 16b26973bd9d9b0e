"""Flash attention, checked against torch. It leaves each stage's text in a folder, for this device and for Hopper."""

import argparse
from pathlib import Path

import torch

import wavegen as wg

B, H, M, N, D, E = wg.dims("B H M N D E")


@wg.kernel(grid={B: 1, H: 1, M: None}, loop={N: None})
def attention(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    *,
    causal: bool = False,
):
    queries = wg.read(q)
    visible = (lambda: wg.index(N) <= wg.index(M)) if causal else None

    @wg.iterate(N, init=(-1e30, 0.0, 0.0), where=visible)
    def state(peak, total, acc):
        s = wg.mma(queries, wg.read(k)) * scale
        new_peak = wg.max(s, peak, dim=N)
        p, alpha = wg.exp(s - new_peak), wg.exp(peak - new_peak)
        return new_peak, wg.sum(p, total * alpha, dim=N), wg.mma(p.to(v.dtype), wg.read(v), acc * alpha)

    _, total, acc = state
    wg.write(acc / total, out)


def save_stages(compiled, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for stage in ("graph", "scheduled", "expanded", "mlir", "asm"):
        (folder / f"attention.{stage}").write_text(getattr(compiled, stage))
    return folder / "attention.mlir"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build"))
    folder = parser.parse_args().folder

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    q, k, v = torch.randn(3, 2, 4, 1000, 64, device=device, dtype=dtype)
    out, scale = torch.empty_like(q), 64**-0.5
    attention(q, k, v, out, scale, causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=3e-2 if device == "cuda" else 1e-4)
    print(f"Causal attention on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")
    print("Its MLIR is in", save_stages(attention.compile(q, k, v, out, scale, causal=True), folder / device))

    meta = torch.empty(4, 16, 4096, 128, device="meta", dtype=torch.bfloat16)
    hopper = attention.compile(meta, meta, meta, meta, scale, causal=True, target="sm_90a")
    print("The same kernel for Hopper is in", save_stages(hopper, folder / "sm_90a"))


if __name__ == "__main__":
    main()
