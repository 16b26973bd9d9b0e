"""Saves a kernel as a module for IREE's runtime, and runs that file with no compiler."""

import sys
from pathlib import Path

import torch

import wavegen as wg

M, N = wg.dims("M N")


@wg.kernel(grid={M: None})
def softmax(x: wg.Memory[M, N], out: wg.Memory[M, N], temperature: float):
    scores = wg.read(x) / temperature
    weights = wg.exp(scores - wg.max(scores, dim=N))
    wg.write(weights / wg.sum(weights, dim=N), out)


def main() -> None:
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "build", "softmax.vmfb")
    path.parent.mkdir(parents=True, exist_ok=True)
    example = torch.empty(1, 4, device="meta")
    softmax.compile(example, example, 1.0, target="cpu").save(path)

    x, out = torch.randn(1000, 4), torch.empty(1000, 4)  # N is compiled in, and M is free
    wg.load(path)(x, out, 0.5)
    torch.testing.assert_close(out, (x / 0.5).softmax(1))
    print("The saved kernel matches torch. With no wavegen, run it as:")
    print(f'  iree-run-module --module="{path}" --input="1x4xf32=1 2 3 4" --input=1x4xf32 --input=0.5')


if __name__ == "__main__":
    main()
