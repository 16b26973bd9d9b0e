"""A random program: a kernel's source, its arguments and the schedules to try."""

import linecache
from dataclasses import dataclass

import torch

import wavegen as wg

from .bounded import FLOATS, INTEGERS

DTYPES = FLOATS | {name: getattr(torch, kind.__name__) for name, kind in INTEGERS.items()} | {"bool": torch.bool}
POSITIONS, CODES = "its positions", "the 2:4 codes"  # what a tensor may hold, if not random numbers of a range
_LEGAL_CODES = torch.tensor([0x4, 0x8, 0x9, 0xC, 0xD, 0xE])
_PATCH = 128  # positions along each axis
_GUARD = 256  # elements before and after a tensor


@dataclass(frozen=True)
class Tensor:
    dims: tuple
    dtype: str
    shape: tuple
    strides: tuple
    offset: int
    values: range | str
    outliers: tuple = ()  # values that a few elements have
    patchy: bool = False  # whether it has patches of one value, so that some of a mask's tiles are empty or full
    block_mask: bool = False

    def __str__(self):
        kind = ", in patches" * self.patchy + ", as a BlockMask" * self.block_mask
        kind += f", and some of {self.outliers}" * bool(self.outliers)
        return f"shape {self.shape}, strides {self.strides}, offset {self.offset}, values in {self.values}{kind}"

    def view(self, buffer):
        return buffer.as_strided(self.shape, self.strides, _GUARD + self.offset)

    def buffer(self, generator):
        """Its elements, among guard elements that are NaN or a pattern."""
        span = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides))
        buffer = torch.empty(span + self.offset + 2 * _GUARD, dtype=DTYPES[self.dtype])
        buffer.view(torch.uint8).fill_(0xFF if buffer.is_floating_point() else 0x5B)
        distinct = self.view(buffer)[tuple(slice(None if stride else 1) for stride in self.strides)]
        numbers = self._numbers(distinct.shape, generator)
        if self.patchy:
            patches = torch.randint(-2, 3, [-(-size // _PATCH) for size in distinct.shape], generator=generator)
            patches = patches[torch.meshgrid([torch.arange(size) // _PATCH for size in distinct.shape], indexing="ij")]
            numbers = torch.where(patches == 0, numbers, patches)
        numbers = numbers.float() if self.dtype in FLOATS else numbers
        for outlier in self.outliers if numbers.numel() else ():  # one NaN spoils a whole sum, so they are fewer
            count = 1 + numbers.numel() // (4096 if self.dtype in FLOATS else 32)
            numbers.view(-1)[torch.randint(numbers.numel(), (count,), generator=generator)] = outlier
        distinct.copy_(numbers > 0 if self.dtype == "bool" else numbers)
        return buffer

    def _numbers(self, shape, generator):
        if self.values == POSITIONS:
            return torch.arange(shape.numel())
        if self.values == CODES:
            return (_LEGAL_CODES[torch.randint(6, (*shape, 8), generator=generator)] << 4 * torch.arange(8)).sum(-1)
        return torch.randint(self.values.start, self.values.stop, shape, generator=generator)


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
