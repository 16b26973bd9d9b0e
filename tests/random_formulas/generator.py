"""Draws a function line by line. Each line is evaluated at once, which gives its dims and its dtype."""

import math
import re

import torch

from .case import Case, Tensor, namespace
from .eager import Eager
from .moves import MOVES
from .named import SHAKES, Dim, Run, Unfit, finest

_SIZES = (1, 2, 3, 3, 4, 5, 5, 7, 8, 9, 12, 16, 17)
_LONG = (20, 33, 40, 64, 70, 130, 300)
_OUTLIERS = (-math.inf, -math.inf, math.inf, math.nan, 1e30, -1e30, 3e4, -200.0)
_LARGEST_VALUE = 30_000

# At the usual settings small tensors fit one kernel. These make the planner treat them as it treats large ones.
_SETTINGS = {
    "functions.plans.Limits": [(16384, 576, 32768), (256, 16, 1024), (64, 8, 256), (16, 4, 32), (4, 2, 8)],
    "planning.planner.SPARE_BYTES": [1 << 30, 4096, 256],
    "formula.keeping.SPARE_BYTES": [1 << 30, 0],
    "formula.keeping._DEPTH_OF_A_TRIP": [800, 4],
    "planning.costs._LAUNCH": [3e-6, 1e-9, 0],
    "planning.costs._PRODUCT": [2.5e-15, 1e-10],
    "planning.costs._OPERATION": [3e-14, 3e-14, 1e-11],
    "planning.costs._MULTIPROCESSORS": [132, 1],
    "planning.lookups._LONGEST_SHUFFLED": [256, 0],
    "planning.lookups._MOST_COMPARED": [16, 0],
    "planning.ranks.LONGEST_RANKED": [2048, 16],
}


class Draft:
    def __init__(self, rng):
        self.rng, self.lines, self.tensors, self.pool = rng, [], {}, []
        sizes = {name: rng.choice(_SIZES) for name in "BEJKMN"}
        sizes |= {name: rng.choice(_LONG) for name in rng.sample("KMN", rng.choice([0, 1, 1, 2]))}
        sizes |= {rng.choice("BEJKMN"): 0} if rng.random() < 0.05 else {}
        self.run = Run(sizes | {"P": sizes["N"], "Q": sizes["M"]})
        self.scale = float(torch.tensor(rng.choice([0.3, 0.3, 0.125, 2.0, -0.5, 0.0])))
        self.names = namespace(Eager(self.run)) | {"scale": self.scale}
        self.dtype = rng.choice(["f32", "f32", "f32", "bf16", "f16"])
        self.values, self.grouping = rng.choice(["smooth", "short"]), rng.choice([0, 0, 0.35])
        self._extremes = rng.choice([0, 0, 0, 0.4])

    def __getitem__(self, name):
        return self.names[name]

    def let(self, text):
        value = eval(text, self.names)
        if value.data.numel() > _LARGEST_VALUE or len(value.dims) > 4:
            raise Unfit
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.names[name] = value
        return name

    def some_dim(self, x, own=1.0):
        """One of the value's, by the chance `own`, and else another."""
        dims = self[x].dims if x else ()
        if dims and self.rng.random() < own:
            return self.rng.choice(dims)
        others = [name for name in "BEJKMNKMNP" if name not in (dim.name for dim in dims)]
        return Dim(self.rng.choice(others), self.rng.choice([2, 4]) if self.rng.random() < self.grouping / 3 else 1)

    def tensor(self, dims, dtype=None, values=None):
        rng, dims = self.rng, list(finest(dims))
        rng.shuffle(dims)
        if math.prod(map(self.run.size, dims)) > _LARGEST_VALUE:
            raise Unfit
        outlier = rng.choice(_OUTLIERS) if not dtype and rng.random() < self._extremes else None
        wanted = not dtype and rng.random() < 0.7
        dtype, name = dtype or rng.choice([self.dtype, self.dtype, "f32"]), f"x{len(self.tensors)}"
        tensor = Tensor(
            tuple(dims), dtype, rng.getrandbits(30), values or self.values, outlier, wanted, rng.random() < 0.2
        )
        self.tensors[name], self.names[name] = tensor, tensor.stored(tensor.elements(self.run.sizes))
        return name

    def read(self, dims, dtype=None, values=None):
        return f"wg.read({self.tensor(dims, dtype, values)})"

    def floats(self, dims):
        return self.let(self.read(dims))

    def partner(self, x):
        """An earlier value, or a new tensor with some of its dims."""
        if self.rng.random() < 0.5:
            return self.rng.choice(self.pool)
        dims = [dim for dim in self[x].dims if self.rng.random() < 0.7]
        return self.floats([*dims, *[self.some_dim(x, 0)] * (self.rng.random() < 0.25)])


def generate(rng, moves=None):
    draft = Draft(rng)
    wanted = 1 + (moves or rng.choice([1, 2, 2, 3, 3, 4, 5, 7]))
    while len(draft.pool) < wanted:
        try:
            if not draft.pool:
                draft.pool.append(draft.floats([draft.some_dim(None) for _ in range(rng.randint(2, 3))]))
            x = draft.pool[-1] if rng.random() < 0.85 else rng.choice(draft.pool)
            draft.pool.append(rng.choices(list(MOVES), MOVES.values())[0](draft, x))
        except Unfit:
            continue
    return _finished(draft)


def _finished(draft):
    rng, last = draft.rng, draft.pool[-1]
    for dim in draft[last].dims if rng.random() < 0.15 else ():
        last = draft.let(f"wg.{rng.choice(['sum', 'mean'])}({last}, dim={dim})")
    others = [line.split()[0] for line in draft.lines]
    results = []
    for name in [last, *rng.choices(others, k=rng.choice([0, 0, 1, 1, 2]))]:
        dims, dtype = draft[name].dims, draft[name].dtype
        dtype = rng.choice([dtype, draft.dtype]) if dtype in SHAKES else dtype
        results.append((name, tuple(rng.sample(dims, len(dims))), dtype))
    used, lines = {name for name, _, _ in results}, []
    for line in reversed(draft.lines):
        if line.split()[0] in used:
            lines.insert(0, line)
            used.update(re.findall(r"\w+", line))
    tensors = {name: tensor for name, tensor in draft.tensors.items() if name in used} or dict(
        [*draft.tensors.items()][:1]
    )
    axes = {dim for tensor in tensors.values() for dim in tensor.dims}
    sizes = {name: size for name, size in draft.run.sizes.items() if name in used | {dim.name for dim in axes}}
    twins = {twin for twin, root in ("PN", "QM") if Dim(root) in axes and f"{{{root}: {twin}}})" in str(lines)}
    twins = {twin for twin in twins if any("rename" in line and f": {twin}}})" in line for line in lines)}
    scalars = {name.lower(): size for name, size in sizes.items() if Dim(name) not in axes and name not in twins}
    scalars |= {"scale": draft.scale} if "scale" in used else {}
    settings = {name: rng.choice(choices) for name, choices in _SETTINGS.items()} if rng.random() < 0.85 else {}
    settings |= {"planning.lookups.LONGEST_RANKED": settings["planning.ranks.LONGEST_RANKED"]} if settings else {}
    unused = rng.randrange(len(results)) if results[1:] and rng.random() < 0.3 else None
    name = f"formula_{rng.getrandbits(32):08x}"
    return Case(name, tuple(lines), tuple(results), sizes, tensors, scalars, settings, unused)
