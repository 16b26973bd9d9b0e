"""What the tests of saved kernels share."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy
import torch
from iree._runtime import libs

import wavegen as wg

M, N, R = wg.dims("M N R")


@wg.kernel(grid={M: 16})
def update(
    x: wg.Memory[M, N],
    bias: wg.Memory[N],
    out: wg.Memory[M, N],
    count: wg.Memory[()],
    rows: wg.Size[R],
    scale: float,
    shift: int,
    on: bool,
    *,
    sign: int = 1,
):
    """It writes only the first rows of `out`, and counts them."""

    @wg.when((wg.index(M) < rows) & on)
    def _():
        value = sign * wg.read(x) * scale + shift
        wg.write(value if bias is None else value + wg.read(bias), out)
        wg.atomic_add(wg.full([M], 1, wg.i32), count)


def update_arguments(rows=40, device="cpu"):
    x = torch.randint(-9, 9, (rows, 8), device=device).float()
    return [x, None, torch.full_like(x, 77), torch.tensor(100, dtype=torch.int32, device=device), 35, 0.5, 3, True]


def run_module(path, *inputs, device="local-task", results=1):
    """With IREE's own binary, in which there is no Python. It gives the results, or what the tool said."""
    folder, flags = Path(path).parent, [f"--module={path}", f"--device={device}", "--function=main"]
    for number, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            numpy.save(folder / f"input{number}.npy", value.numpy())
            value = f"@input{number}.npy"
        flags.append(f"--input={value}")
    flags += [f"--output=@result{number}.npy" for number in range(results)]
    # So little that a kernel which counted on the workers' own memory would fail.
    command = [Path(libs.library_path, "iree-run-module"), "--task_worker_local_memory=4096", *flags]
    done = subprocess.run(command, cwd=folder, env=None if device == "cuda" else {}, capture_output=True, text=True)
    if done.returncode:
        assert done.returncode > 0, f"signal {-done.returncode}: {done.stderr}"
        return done.stderr
    return [torch.from_numpy(numpy.load(folder / f"result{number}.npy")) for number in range(results)]


def manifest_of(path):
    return json.loads(Path(path).read_bytes().splitlines()[-2])


def with_manifest(path, new_path, without=None, **changes):
    """A copy as another machine would have written it, made by the documented format."""
    front = Path(path).read_bytes().rsplit(b"\n", 3)[0]
    manifest = {key: value for key, value in manifest_of(path).items() if key != without}
    content = front + b"\n" + json.dumps(manifest | changes).encode() + b"\n"
    new_path.write_bytes(content + hashlib.sha256(content).hexdigest().encode() + b"\n")
    return new_path
