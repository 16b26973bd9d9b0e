"""How the files beside this one were saved, by wavegen at commit d1d7ab9. Never save them again.

ATEN_CPU_CAPABILITY=default python source.py    # so that any x86-64 CPU runs it
"""

from pathlib import Path

import torch

import wavegen as wg

M, N, R = wg.dims("M N R")


@wg.kernel(grid={M: 16})
def step(
    x: wg.Memory[M, N],
    out: wg.Memory[M, N],
    pairs: wg.Memory[N / 2],
    absent: wg.Memory[N],
    count: wg.Memory[()],
    rows: wg.Size[R],
    shift: int,
    on: bool,
    scale: float = 0.5,
):
    @wg.when((wg.index(M) < rows) & on)
    def _():
        wg.write(wg.read(x) * scale + shift, out)
        wg.atomic_add(wg.full([M], 1, wg.i32), count)


if __name__ == "__main__":
    x, count = torch.empty(40, 8), torch.zeros((), dtype=torch.int32)
    for target in ("cpu", "sm_80"):
        compiled = step.compile(x, x, torch.empty(4), None, count, 35, 2**40, True, target=target)
        compiled.save(Path(__file__).with_name(f"{target}.vmfb"))
