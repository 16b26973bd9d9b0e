"""The 2:4 format: pruning, compressing and checking, in plain torch. docs/sparse.md defines it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from wavegen.ir import Error
from wavegen.ir.divided import COLUMNS_PER_WORD
from wavegen.language.torch_op.base import Op
from wavegen.runtime.saving.exporting import check_not_exporting

from ._common import BYTES, FLOATS, check_tensors, rounded_up

SPARSE_DTYPES = (torch.float16, torch.bfloat16, *BYTES)
_GROUP = 4  # columns
_CODES_PER_WORD = COLUMNS_PER_WORD // _GROUP
_PADDING_CODE = 0x4
_ROWS_PER_VECTOR = 4  # of metadata, in 16 bytes
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # torch neither gathers nor masks every float dtype


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A 2:4 matrix `[M, K]`, as `values[M, K / 2]` and `metadata[M, K / 32]`. Making one checks every code."""

    values: torch.Tensor
    metadata: torch.Tensor

    def __post_init__(self) -> None:
        check_tensors(SPARSE_DTYPES, values=self.values)
        check_tensors((torch.int32,), metadata=self.metadata)
        if self.metadata.device != self.values.device:
            raise Error(f"metadata is on {self.metadata.device}, but values is on {self.values.device}")
        if self.values.dim() != 2 or self.values.shape[1] % 2:
            raise Error(f"values must be a matrix with an even number of columns, not {tuple(self.values.shape)}")
        expected = (self.shape[0], words_for(self.shape[1]))
        if self.metadata.shape != expected:
            raise Error(
                f"metadata must be torch.int32 of shape {expected} for values of shape {tuple(self.values.shape)},"
                f" not {tuple(self.metadata.shape)}"
            )
        codes = _codes(self.metadata)
        if place := _first(codes & 3 >= codes >> 2):
            raise Error(
                f"metadata has the illegal code {int(codes[place]):#x} for row {place[0]}, column {place[1] * _GROUP}"
            )

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.values.shape[0], 2 * self.values.shape[1]))

    def to_dense(self) -> torch.Tensor:
        rows, groups = self.shape[0], self.shape[1] // _GROUP
        codes, kept = _codes(self.metadata)[:, :groups], _bits(self.values).reshape(rows, groups, 2)
        places = torch.stack([codes & 3, codes >> 2], -1).long()
        dense = kept.new_zeros(rows, groups, _GROUP).scatter_(-1, places, kept)
        return dense.view(self.values.dtype).view(self.shape)


def prune_2_4(a: torch.Tensor) -> torch.Tensor:
    """`a` with all but the two largest magnitudes in each four columns set to zero. Ties go to the left; NaN stays."""
    _check_matrix(a, (*FLOATS, *BYTES))
    magnitudes = _grouped(a.detach()).float().abs().nan_to_num(nan=torch.inf, posinf=torch.finfo(torch.float32).max)
    return _grouped(_bits(a)).masked_fill(~_top_two(magnitudes), 0).contiguous().view(a.dtype).view(a.shape)


def compress_2_4(a: torch.Tensor) -> SparseMatrix:
    """A matrix with at most two non-zeros in each four columns, as those values and their places."""
    _check_matrix(a, SPARSE_DTYPES)
    check_not_exporting("compress_2_4", "it checks its input on the host; compress the weights first")
    values, words = _compress(a.detach())
    sparse = object.__new__(SparseMatrix)  # its codes are legal, and a tracer could not check them
    object.__setattr__(sparse, "values", values)
    object.__setattr__(sparse, "metadata", words[:, : a.shape[0]].T)
    return sparse


def _compressed(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    nonzero = _grouped(a).float() != 0
    if place := _first(nonzero.sum(-1, dtype=torch.uint8) > 2):
        row, column = place[0], place[1] * _GROUP
        raise Error(
            f"a is not 2:4 sparse: row {row} has {int(nonzero[place].sum())} non-zeros in the four columns from column"
            f" {column}; use prune_2_4(a)"
        )
    kept = _top_two(nonzero).to(torch.uint8)
    low, high = kept.argmax(-1), _GROUP - 1 - kept.flip(-1).argmax(-1)
    values = _grouped(_bits(a)).gather(-1, torch.stack([low, high], -1)).flatten(1).contiguous().view(a.dtype)

    (rows, groups), words = low.shape, words_for(a.shape[1])
    codes = torch.full((rows, words * _CODES_PER_WORD), _PADDING_CODE, dtype=torch.uint8, device=a.device)
    codes[:, :groups] = low + 4 * high
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    packed = pairs.reshape(rows * words, 4).view(torch.int32) if pairs.numel() else pairs.int()
    return values, _by_columns(packed.view(rows, words))


def _new_compressed(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = a.shape
    words = a.new_empty((words_for(columns), rounded_up(rows, _ROWS_PER_VECTOR)), dtype=torch.int32)
    return a.new_empty((rows, columns // 2)), words


_compress = Op("wavegen::compress_2_4", "(Tensor a) -> (Tensor, Tensor)", _compressed, _new_compressed)


def words_for(columns: int) -> int:
    return -(-columns // COLUMNS_PER_WORD)


def laid_out(metadata: torch.Tensor) -> torch.Tensor:
    """The same words, stored as the kernel likes them."""
    return _by_columns(metadata).T[: len(metadata)]


def _by_columns(metadata: torch.Tensor) -> torch.Tensor:
    """The transpose, with its rows padded to 16 bytes: a tile's words then lie in a few long runs, as TMA likes."""
    rows, words = metadata.shape
    padded = metadata.new_zeros(words, rounded_up(rows, _ROWS_PER_VECTOR))
    padded[:, :rows] = metadata.T
    return padded


def _check_matrix(a: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensors(dtypes, a=a)
    if a.dim() != 2 or a.shape[1] % _GROUP:
        raise Error(f"a must be a matrix whose number of columns is a multiple of 4, but its shape is {tuple(a.shape)}")


def _bits(x: torch.Tensor) -> torch.Tensor:
    return x.detach().resolve_neg().view(_BITS[x.itemsize])


def _grouped(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(x.shape[0], x.shape[1] // _GROUP, _GROUP)


def _top_two(scores: torch.Tensor) -> torch.Tensor:
    """Whether fewer than two of its group beat each score, where an equal one to its left does."""
    beaten = torch.zeros_like(scores, dtype=torch.uint8)
    for distance in range(1, _GROUP):
        right_wins = scores[..., distance:] > scores[..., :-distance]
        beaten[..., :-distance] += right_wins
        beaten[..., distance:] += ~right_wins
    return beaten < 2


def _codes(metadata: torch.Tensor) -> torch.Tensor:
    """One for each group, padding included."""
    return torch.stack([(metadata >> bit & 15).to(torch.uint8) for bit in range(0, 32, 4)], -1).flatten(1)


def _first(found: torch.Tensor) -> tuple[int, int] | None:
    """The row and the column of the first True."""
    if found.is_meta or not found.any():
        return None
    return divmod(int(found.to(torch.uint8).flatten().argmax()), found.shape[1])
