"""A random function: its source, its arguments, and the planner's settings."""

import linecache
import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from .named import DTYPES, SHAKES, Dim

NAMES = "B E J K M N P Q"
HEAD = f'{NAMES.replace(" ", ", ")} = wg.dims("{NAMES}")'


@dataclass(frozen=True)
class Tensor:
    dims: tuple
    dtype: str
    seed: int
    values: str | range  # floats are "smooth", or "short" so that they add up exactly and tie
    outlier: float | None = None  # that a few elements have, or a run of them
    needs_gradient: bool = False
    is_transposed: bool = False

    def elements(self, sizes):
        shape, generator = [-(-sizes[dim.name] // dim.divisor) for dim in self.dims], torch.Generator()
        generator.manual_seed(self.seed)
        if isinstance(self.values, range):
            x = torch.randint(self.values.start, self.values.stop, shape, generator=generator)
        else:
            x = torch.randn(shape, generator=generator)
            x = (x * 4).round() / 4 if self.values == "short" else x
        if self.outlier is not None and x.numel():
            first = int(torch.randint(x.numel(), (), generator=generator))
            x.view(-1)[first : first + (1 + x.numel() // 3 if self.outlier < 0 else 1)] = self.outlier
        x = x > 0 if self.dtype == "bool" else x.to(DTYPES[self.dtype])
        return x.mT.contiguous().mT if self.is_transposed and x.dim() > 1 else x

    def stored(self, x):
        """As the eager evaluation takes it."""
        return SimpleNamespace(data=x.double() if self.dtype in SHAKES else x, dims=self.dims, dtype=self.dtype)


def memory(dims, dtype=None):
    return f"wg.Memory[{', '.join([*map(str, dims), *([f'wg.{dtype}'] if dtype else [])]) or '()'}]"


@dataclass(frozen=True, repr=False)
class Case:
    name: str
    lines: tuple
    results: tuple  # for each, its name, its dims in order, and its dtype
    sizes: dict
    tensors: dict
    scalars: dict  # floats, and the sizes of the dims that no tensor has
    settings: dict  # for each of the planner's constants, by its dotted name
    unused: int | None = None  # the result that gets no gradient

    @property
    def source(self):
        parameters = [f"{name}: {memory(tensor.dims)}" for name, tensor in self.tensors.items()]
        parameters += [
            f"{name}: {'float' if isinstance(x, float) else f'wg.Size[{name.upper()}]'}"
            for name, x in self.scalars.items()
        ]
        returns = ", ".join(memory(dims, dtype) for _, dims, dtype in self.results)
        body = [*self.lines, f"return {', '.join(name for name, _, _ in self.results)},"]
        head = [HEAD, "@wg.function", f"def {self.name}({', '.join(parameters)}) -> tuple[{returns}]:"]
        return "\n".join([*head, *(f"    {line}" for line in body), ""])

    def __repr__(self):
        facts = {"sizes": self.sizes, **self.tensors, **self.scalars, "settings": self.settings}
        return self.source + "".join(f"# {name}: {fact}\n" for name, fact in facts.items())

    def function(self, wg):
        file, names = "<random formula>", {"wg": wg, "inf": math.inf}
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        exec(compile(self.source, file, "exec"), names)
        return names[self.name]


def namespace(eager):
    return {"wg": eager, "inf": math.inf, **{name: Dim(name) for name in NAMES.split()}}
