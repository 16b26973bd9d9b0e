"""Summaries of a bool mask: first of small granules, and from those of any tiles that they divide."""

import wavegen as wg

A, B, M, N = wg.dims("A B M N")
R, C = wg.dims("R C")  # granules
L, T, U, E = wg.dims("L T U E")  # lines of tiles, the tiles of a line and their twins, and a table's entries
Y, X = wg.dims("Y X")  # within a granule, or within a tile

_LOW_BITS, _HIGH_BITS = 0x01010101, 0x80808080 - 2**32


def flag_granules(
    mask: wg.Memory[A, B, M, N],
    some: wg.Memory[A, B, R, C],
    every: wg.Memory[A, B, R, C],
    rows: wg.Size[Y],
    columns: wg.Size[X],
    *,
    height: int,
    width: int,
) -> None:
    """Whether some of a granule's elements are true, and whether every one is. `mask` is bools, or i32 of four each.

    `height` and `width` repeat the sizes as constants, which shows the compiler that a granule's rows are aligned.
    """
    row, column = wg.index(R) * height + wg.index(Y), wg.index(C) * width + wg.index(X)
    part = wg.read(mask, at={M: row, N: column})
    if mask.dtype == wg.bool:
        has_true, has_false = part, ~part
    else:
        has_true, has_false = part != 0, (part - _LOW_BITS) & ~part & _HIGH_BITS != 0
    has_false = wg.max(has_false & (row < wg.size(M)), dim=Y) & (column < wg.size(N))
    wg.write(wg.max(wg.max(has_true, dim=Y), dim=X), some)
    wg.write(~wg.max(has_false, dim=X), every)


def list_live_tiles(
    some: wg.Memory[A, B, R, C],
    every: wg.Memory[A, B, R, C],
    table: wg.Memory[A, B, L, E],
    height: wg.Size[Y],
    width: wg.Size[X],
    tiles_and_end: wg.Size[T],
    whole_tiles: int,
) -> None:
    """The table that `ir.Summary` describes, for tiles of `height` by `width` granules that are walked along C."""

    @wg.iterate(T, init=0)
    def _(earlier: wg.Value) -> wg.Value:
        tile = wg.index(T)

        @wg.iterate(Y, init=(False, tile >= whole_tiles))
        def flags(live: wg.Value, partial: wg.Value) -> tuple[wg.Value, wg.Value]:
            row = wg.index(L) * height + wg.index(Y)

            @wg.iterate(X, init=(live, partial))
            def merged(live: wg.Value, partial: wg.Value) -> tuple[wg.Value, wg.Value]:
                at = {R: row, C: tile * width + wg.index(X)}
                has_true = wg.max(wg.read(some, at), dim=X)
                has_false = wg.max(~wg.read(every, at), dim=X) & (row < wg.size(R))
                return wg.max(has_true, live, dim=Y), wg.max(has_false, partial, dim=Y)

            return merged

        live, partial = flags
        before = wg.sum(wg.rename(live, {T: U}) & (wg.index(U) < tile), earlier, dim=U)
        wg.write(before, table, at={E: 2 * tile})
        wg.write(2 * tile + partial, table, at={E: wg.where(live, 2 * before + 1, -1)})
        return wg.sum(live, earlier, dim=T)
