"""A random program: a kernel's source, its arguments and the schedules to try."""

import linecache
from dataclasses import dataclass

import torch

import wavegen as wg

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}
_PATCH = 128  # positions along each axis
_GUARD = 256  # elements before and after a tensor


@dataclass(frozen=True)
class Tensor:
    dims: tuple
    dtype: str
    shape: tuple
    strides: tuple
    offset: int
    values: range
    patchy: bool = False  # whether it has patches of one value, so that some of a mask's tiles are empty or full
    block_mask: bool = False

    def __str__(self):
        kind = ", in patches" * self.patchy + ", as a BlockMask" * self.block_mask
        return f"shape {self.shape}, strides {self.strides}, offset {self.offset}, values in {self.values}{kind}"

    def view(self, buffer):
        return buffer.as_strided(self.shape, self.strides, _GUARD + self.offset)

    def buffer(self, generator):
        """Whole numbers, among guard elements that are NaN or a pattern."""
        span = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides))
        buffer = torch.empty(span + self.offset + 2 * _GUARD, dtype=DTYPES[self.dtype])
        buffer.view(torch.uint8).fill_(0xFF if buffer.is_floating_point() else 0x5B)
        distinct = self.view(buffer)[tuple(slice(None if stride else 1) for stride in self.strides)]
        numbers = torch.randint(self.values.start, self.values.stop, distinct.shape, generator=generator)
        if self.patchy:
            patches = torch.randint(-2, 3, [-(-size // _PATCH) for size in distinct.shape], generator=generator)
            patches = patches[torch.meshgrid([torch.arange(size) // _PATCH for size in distinct.shape], indexing="ij")]
            numbers = torch.where(patches == 0, numbers, patches)
        distinct.copy_(numbers > 0 if self.dtype == "bool" else numbers)
        return buffer


@dataclass(frozen=True, repr=False)
class Program:
    source: str  # defines `kernel`
    tensors: dict
    scalars: dict
    schedules: tuple  # arguments of `configure`, as text; each is tried if the one before is refused

    def __repr__(self):
        arguments = [f"# {name}: {value}" for name, value in (self.tensors | self.scalars).items()]
        return "\n".join([self.source, *arguments, *(f"# configure({text})" for text in self.schedules)])

    def kernel(self, schedule=""):
        file, names = "<random program>", {"wg": wg}
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        exec(compile(self.source, file, "exec"), names)
        return eval(f"kernel.configure({schedule})", names)

    def buffers(self):
        generator = torch.Generator().manual_seed(len(self.source))
        return {name: tensor.buffer(generator) for name, tensor in self.tensors.items()}

    def arguments(self, buffers):
        return {name: tensor.view(buffers[name]) for name, tensor in self.tensors.items()} | self.scalars
