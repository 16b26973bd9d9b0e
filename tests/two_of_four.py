"""The 2:4 format as docs/sparse.md defines it, written apart from the library's own code."""

import itertools

import torch
from support import guarded

F8 = torch.float8_e4m3fn
SPARSE_DTYPES = (torch.float16, torch.bfloat16, torch.int8, F8)
_PAIRS = torch.tensor(list(itertools.combinations(range(4), 2)))


def random_sparse(m, k, dtype, most=4):
    """Values, metadata stored by columns, and the f64 matrix that they stand for. Every legal code occurs."""
    values, places = torch.randint(-most, most + 1, (m, k // 4, 2)), _PAIRS[torch.randint(6, (m, k // 4))]
    dense = (torch.nn.functional.one_hot(places, 4) * values[..., None]).sum(-2).view(m, k)
    codes = torch.nn.functional.pad(places[..., 0] + 4 * places[..., 1], (0, -(k // 4) % 8), value=4)
    words = (codes.view(m, -(-k // 32), 8) * 16 ** torch.arange(8)).sum(-1).int()
    return guarded(values.view(m, k // 2).to(dtype)), guarded(words.T).T, dense.double()


def sums_of(dtype):
    return torch.int32 if dtype == torch.int8 else torch.float32
