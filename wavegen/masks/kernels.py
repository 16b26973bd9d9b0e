"""Summaries of a bool mask: first of small granules, and from those of any tiles that they divide.

They use only the public language, but import it by its parts, since the package itself imports them.
"""

from wavegen.ir import boolean
from wavegen.language.dims import Size, dims
from wavegen.ops import reduce
from wavegen.ops.control import iterate
from wavegen.ops.elementwise import where
from wavegen.ops.expression import Expression as Value
from wavegen.ops.memory import Memory, read, write
from wavegen.ops.shape import index, rename, size

A, B, M, N = dims("A B M N")
R, C = dims("R C")  # granules
L, T, U, E = dims("L T U E")  # lines of tiles, the tiles of a line and their twins, and a table's entries
(K,) = dims("K")  # the lines again
Y, X = dims("Y X")  # within a granule, or within a tile

_LOW_BITS, _HIGH_BITS = 0x01010101, 0x80808080 - 2**32


def flag_granules(
    mask: Memory[A, B, M, N],
    some: Memory[A, B, R, C],
    every: Memory[A, B, R, C],
    rows: Size[Y],
    columns: Size[X],
    *,
    height: int,
    width: int,
) -> None:
    """Whether some of a granule's elements are true, and whether every one is. `mask` is bools, or i32 of four each.

    `height` and `width` repeat the sizes as constants, which shows the compiler that a granule's rows are aligned.
    """
    row, column = index(R) * height + index(Y), index(C) * width + index(X)
    part = read(mask, at={M: row, N: column})
    if mask.dtype == boolean:
        has_true, has_false = part, ~part
    else:
        has_true, has_false = part != 0, (part - _LOW_BITS) & ~part & _HIGH_BITS != 0
    has_false = reduce.max(has_false & (row < size(M)), dim=Y) & (column < size(N))
    write(reduce.max(reduce.max(has_true, dim=Y), dim=X), some)
    write(~reduce.max(has_false, dim=X), every)


def list_live_tiles(
    some: Memory[A, B, R, C],
    every: Memory[A, B, R, C],
    table: Memory[A, B, L, E],
    height: Size[Y],
    width: Size[X],
    tiles_and_end: Size[T],
    whole_tiles: int,
) -> None:
    """The table that `ir.Summary` describes, for tiles of `height` by `width` granules that are walked along C."""

    @iterate(T, init=0)
    def _(earlier: Value) -> Value:
        tile = index(T)

        @iterate(Y, init=(False, tile >= whole_tiles))
        def flags(live: Value, partial: Value) -> tuple[Value, Value]:
            row = index(L) * height + index(Y)

            @iterate(X, init=(live, partial))
            def merged(live: Value, partial: Value) -> tuple[Value, Value]:
                at = {R: row, C: tile * width + index(X)}
                has_true = reduce.max(read(some, at), dim=X)
                has_false = reduce.max(~read(every, at), dim=X) & (row < size(R))
                return reduce.max(has_true, live, dim=Y), reduce.max(has_false, partial, dim=Y)

            return merged

        live, partial = flags
        before = reduce.sum(rename(live, {T: U}) & (index(U) < tile), earlier, dim=U)
        write(before, table, at={E: 2 * tile})
        is_end = tile == size(T) - 1
        entry = where(live, 2 * before + 1, where(is_end, size(E) - 1, -1))
        write(where(is_end, 0, 2 * tile + partial), table, at={E: entry})
        return reduce.sum(live, earlier, dim=T)


def rank_lines(table: Memory[A, B, L, E], lines: Size[K]) -> None:
    """Fills the lines' last entries, from the numbers of their live tiles."""
    last = size(E) - 1
    own = read(table, at={E: last - 1})

    @iterate(K, init=0)
    def rank(earlier: Value) -> Value:
        other = read(table, at={L: index(K), E: last - 1})
        return reduce.sum((other > own) | ((other == own) & (index(K) < index(L))), earlier, dim=K)

    write(index(L) - rank, table, at={L: where(index(L) < size(L), rank, -1), E: last})
