"""A program being written: its dims, tensors, lines and scopes, and the choice of its schedule."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass, fields

from wavegen.ir.source import Schedule

from .bounded import FLOATS
from .dims import is_divided, relative, undivided
from .program import DTYPES, POSITIONS, Program, Tensor

_SWITCHES = [field.name for field in fields(Schedule) if field.type == "bool | None"]
_SWITCHES = [name for name in _SWITCHES if name not in ("persistent", "workspace")]  # these are drawn by themselves
_LARGEST_TILE = 128 * 256
_LARGEST_SLOW_TILE = 64 * 96  # off the fast paths, each element is an instruction to compile and simulate
_MOST_STEPS = 24
_LARGEST_VALUE = 1 << 19
_LARGE = (2**31, 2**32, -(2**32), 3 * 2**32, 2**40 + 2**31, 1_700_000_000 * 10**9)  # each is lost in 32 bits


@dataclass(frozen=True)
class Variable:
    name: str
    dims: frozenset
    dtype: str
    exact: bool


class Draft:
    """`rng` is a `random.Random`, or Hypothesis' stand-in for one."""

    def __init__(self, rng):
        self.rng, self.numbers = rng, itertools.count()
        self.matrices = self.chance(0.6)  # whether sizes and ops suit the matrix instructions
        self.fast = self.matrices and self.chance(0.65)  # whether they stay close to the pipelined paths
        self.aligned = self.fast or self.chance(0.5)
        self.half = self.pick("f16", "bf16")
        self.byte = self.pick("i8", "u8", "f8e4m3", "f8e5m2") if self.chance(0.3) else None  # a dtype that it favours
        self.sparse = self.matrices and self.chance(0.3)
        self.divides = self.chance(0.35)
        self.packs = self.chance(0.5 if self.divides else 0.1)  # whether it looks at bits
        self.nonfinite = self.chance(0.2)  # whether floats may be NaN or infinite
        self.large = self.chance(0.25)  # whether integers may need all their bits
        self.sizes, self.tiles = {}, {}
        self.grid = self.pick("M", "M", "MN", "MN", "BM", "BMN", "NM", *([] if self.matrices else ["B", ""]))
        for dim in (*self.grid, *"KLT"):
            self._add_tiled(dim)
        for dim in "DE":
            odd = not self.aligned or self.detour(0.15)
            sizes = (16, 32, 64, 64, 64, 128, 24, 40, 96) if self.matrices else (2, 4, 8, 16, 32, 48, 64, 256)
            self.sizes[dim] = self.pick(1, 3, 5, 17, 33, 50, 72) if odd and self.chance(0.7) else self.pick(*sizes)
        self.sizes["F"] = self.sizes["D"]  # so that one may be renamed to the other
        self.lines, self.tensors, self.scalars, self.twins = [], {}, {}, []
        self.variables, self.written = [], []
        self.open_loops, self.used_loops, self.terms, self.indent = [], [], [], 1

    def chance(self, probability):
        return self.rng.randrange(100) >= 100 - 100 * probability

    def detour(self, probability):
        """The chance of something that keeps a kernel off the fast paths."""
        return self.chance(probability / 3 if self.fast else probability)

    def pick(self, *choices):
        return self.rng.choice(choices)

    def weighted(self, weights):
        return self.rng.choice([choice for choice, weight in weights.items() for _ in range(weight)])

    def shuffled(self, items):
        return self.rng.sample(sorted(items), len(items))

    def some(self, dims, probability=0.5):
        return frozenset(dim for dim in sorted(dims) if self.chance(probability))

    def _add_tiled(self, dim):
        if dim in "BT":
            self.tiles[dim], self.sizes[dim] = 1, self.pick(2, 2, 3, 3, 1, 5 if dim == "T" else 2)
            return
        if not self.matrices:
            tile = self.pick(2, 4, 8, 16, 32, 64, 128, 3, 24, 100)
        elif dim in self.grid and not self.detour(0.7):
            tile = self.pick(64, 128, 128) if self.fast else 64
        elif dim in self.grid:
            tile = self.pick(64, 16, 32, 48, 96, *((128, 192, 256) if self.fast else ()))
        elif self.sparse:
            tile = self.pick(64, 64, 128)
        else:
            tile = self.pick(16, 32, 32, 64, 64, 64, 128, 48)
        most = (3 if len(self.grid) == 1 else 2) if dim in self.grid else 6 if tile <= 32 else 4
        size = self.rng.randint(1, most) * tile - self.pick(0, self.rng.randrange(tile))
        if self.aligned and self.chance(0.85):
            size = -(-size // 8) * 8
        self.tiles[dim] = tile
        self.sizes[dim] = self.pick(1, 1, 0) if self.chance(0.06) else size

    # Dims.

    def is_unit(self, dim):
        return self.tiles.get(dim) == 1

    def in_values(self, dims):
        return frozenset(dim for dim in dims if not self.is_unit(dim))

    @property
    def open_units(self):
        return [dim for dim in (*self.grid, *self.open_loops) if self.is_unit(dim)]

    def fits(self, dims):
        """Whether a value with these dims compiles and runs quickly."""
        tile = math.prod(self.tiles.get(dim, self.sizes[dim]) for dim in dims)
        elements = math.prod(self.sizes[dim] for dim in dims)
        largest = _LARGEST_TILE if self.fast else _LARGEST_SLOW_TILE
        return tile <= largest and elements <= _LARGEST_VALUE and self.steps(dims) <= _MOST_STEPS

    def steps(self, dims):
        """How many times a value with these dims is computed."""
        walked = {*self.grid, *self.open_loops, *map(undivided, dims)} & {*self.tiles}
        return math.prod(-(-self.sizes[dim] // self.tiles[dim]) for dim in walked)

    def new_dim(self, size):
        name = f"P{next(self.numbers)}"
        self.sizes[name] = size
        return name

    def divided(self, dim, divisor):
        name = f"{dim}/{divisor}"
        self.sizes[name] = -(-self.sizes[dim] // divisor)
        if dim in self.tiles:
            self.tiles[name] = 1 if self.is_unit(dim) else max(self.tiles[dim] // divisor, 2)
        return name

    def perhaps_divided(self, dim):
        if not self.divides or self.is_unit(dim) or self.chance(0.5):
            return dim
        return self.divided(dim, self.pick(*(n for n in (2, 2, 4, 8, 16, 32, 64) if n <= self.tiles.get(dim, 32))))

    def index(self, dim):
        is_read = is_divided(dim) and self.chance(0.2)
        return f"wg.read({self.tensor([dim], 'i64', POSITIONS)})" if is_read else f"wg.index({dim})"

    def size(self, dim):
        return f"wg.size({dim})"

    def terms_on(self, dim):
        return [term for term in self.terms if relative(dim, term)]

    def twin(self, dim):
        self.twins.append(f"{dim}{next(self.numbers)}")
        return self.twins[-1]

    # Parameters.

    def tensor(self, dims, dtype, values=range(-3, 4), written=False):
        """Axes of unit dims come first, as batches do, and the others in any order."""
        dims = sorted(self.shuffled(dims), key=lambda dim: not self.is_unit(dim))
        shape, aligned = [self.sizes[dim] for dim in dims], self.aligned and not self.detour(0.09)
        order = self.shuffled(range(len(dims))) if self.chance(0.15) else reversed(range(len(dims)))
        strides, stride = [0] * len(dims), 1 if aligned or self.chance(0.85) else 2
        for axis in order:
            if written or values == POSITIONS or not self.detour(0.05):
                strides[axis], stride = stride, stride * max(shape[axis], 1)
                granule = 16 // DTYPES[dtype].itemsize
                stride = -(-stride // granule) * granule + self.pick(0, 16) if aligned else stride + self.pick(0, 0, 3)
        name, offset = f"t{next(self.numbers)}", 0 if aligned else self.pick(0, 0, 1)
        is_mask = dtype == "bool" and bool(dims) and not written
        patchy, block_mask = is_mask and self.chance(0.6), is_mask and self.chance(0.4)
        outliers = self._outliers(dtype) if isinstance(values, range) and not written else ()
        self.tensors[name] = Tensor(
            tuple(dims), dtype, tuple(shape), tuple(strides), offset, values, outliers, patchy, block_mask
        )
        return name

    def _outliers(self, dtype):
        if dtype in FLOATS and self.nonfinite and self.chance(0.5):
            choices = (math.nan, 448, -240) if dtype == "f8e4m3" else (math.nan, math.inf, -math.inf, -math.inf)
            return self.pick(*choices), self.pick(*choices)
        if dtype == "i8" and self.chance(0.7):
            return -128, 127, self.rng.randint(-127, 126)
        if dtype in ("u8", "i16", "u32") and self.chance(0.5):
            return 2 ** (8 * DTYPES[dtype].itemsize - 1) - 1, 2 ** (8 * DTYPES[dtype].itemsize - 1)
        if dtype == "i32" and self.large and self.chance(0.3):
            return -(2**31), 2**31 - 1
        if dtype == "i64" and self.large and self.chance(0.7):
            return self.large_number(), self.large_number() + self.rng.randint(-2, 9)
        return ()

    def large_number(self):
        return self.pick(*_LARGE)

    def large_operand(self, value):
        """As a run-time scalar, or compiled in."""
        return self.scalar(value) if self.chance(0.6) else f"({value})"

    def scalar(self, value):
        name = f"s{next(self.numbers)}"
        self.scalars[name] = value
        return name

    # Lines.

    def emit(self, line):
        self.lines.append("    " * self.indent + line)

    def name(self, prefix="v"):
        return f"{prefix}{next(self.numbers)}"

    def remember(self, name, dims, dtype, exact):
        self.variables.append(Variable(name, frozenset(dims), dtype, exact))
        return name

    def let(self, text):
        self.emit(f"{(name := self.name())} = {text}")
        return name

    @contextmanager
    def function(self, header, loop=None, terms=()):
        """A nested function. `terms` holds the dims of each term of the condition that it runs under."""
        self.emit(f"def {header}:")
        outer = self.variables, self.open_loops, self.terms
        self.variables, self.terms = [*self.variables], [*self.terms, *terms]
        self.open_loops = [*self.open_loops, *filter(None, [loop])]
        self.used_loops += filter(None, [loop])
        self.indent += 1
        yield
        self.indent -= 1
        self.variables, self.open_loops, self.terms = outer

    # The finished program.

    def _tiles_of(self, dims):
        return "{" + ", ".join(f"{dim}: {self.tiles[dim]}" for dim in dims) + "}"

    def _open_tiles(self, dims):
        """Most are left to the compiler. A tile of 1 is part of the program's meaning."""
        return "{" + ", ".join(f"{dim}: None" for dim in dims if self.tiles[dim] > 1 and self.chance(0.85)) + "}"

    def _schedules(self, loops):
        """With demands that may find nothing to act on, without them, and as the compiler likes."""
        options, demands = [], []
        if self.chance(0.4):
            waves = self.pick(4, 8, 8, 12) if self.matrices and not self.detour(0.6) else self.pick(1, 2, 4, 8, 3, 16)
            options.append(f"waves={waves}")
        if self.chance(0.4):
            options.append(f"stages={self.rng.randint(1, 5)}")
        if self.chance(0.2):
            options.append(f"band={self.rng.randint(1, 3)}")
        if self.chance(0.25):
            options.append(f"persistent={self.chance(0.8)}")
        options += [f"{switch}=False" for switch in _SWITCHES if self.chance(0.07)]
        if self.chance(0.3):
            options.append(f"grid={self._tiles_of(self.grid)}, loop={self._tiles_of(loops)}")
        if self.matrices and self.chance(0.25):
            demands.append("cluster=2")
        if self.chance(0.5):
            demands.append(f"splits={self.pick(2, 3, 4, 8, 11)}, workspace={self.pick(None, None, True)}")
        if self.chance(0.4) and not any(option.startswith("grid") for option in options):
            options.append(f"grid={self._open_tiles(self.grid)}, loop={self._open_tiles(loops)}")
        return tuple(dict.fromkeys(", ".join(parts) for parts in (options + demands, options, [])))

    def finish(self):
        loops = sorted(set(self.used_loops))
        parameters = [
            f"{name}: wg.Memory[{', '.join([*tensor.dims, 'wg.' + tensor.dtype])}]"
            for name, tensor in self.tensors.items()
        ]
        parameters += [f"{name}: {type(value).__name__}" for name, value in self.scalars.items()]
        sized = {dim for tensor in self.tensors.values() for dim in tensor.dims}
        sizes = {dim: self.sizes[dim] for dim in (*self.grid, *loops, *"DEF") if dim not in sized}
        parameters += [f"size_{dim}: wg.Size[{dim}]" for dim in sizes]
        dims = [dim for dim in (*self.sizes, *self.twins) if not is_divided(dim)]
        header = [
            f'{", ".join(dims)} = wg.dims("{" ".join(dims)}")',
            f"@wg.kernel(grid={self._tiles_of(self.grid)}, loop={self._tiles_of(loops)})",
            f"def kernel({', '.join(parameters)}):",
        ]
        scalars = self.scalars | {f"size_{dim}": size for dim, size in sizes.items()}
        return Program("\n".join([*header, *self.lines]), self.tensors, scalars, self._schedules(loops))
