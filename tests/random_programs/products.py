"""Random dense and sparse products."""

from .bounded import FLOATS
from .dims import is_divided
from .program import CODES

_SPARSE_STEP = 64  # a multiple of every sparse instruction's K


def split(draft, dims):
    """The dims of an MMA's operands, without the contracted one."""
    order = draft.shuffled(dims)
    if len(dims) == 2 and not draft.detour(0.1 if draft.matrices else 0.5):
        return frozenset(order[:1]), frozenset(order[1:])
    left = draft.some(dims)
    return left, (dims - left) | draft.some(left, 0.3)


def _may_be_sparse(draft, operands, dim):
    left, right = operands
    if len(left) != 1 or len(right) != 1 or left == right or any(map(is_divided, {*left, *right, dim})):
        return False
    only_masks_b = all(term <= {*right, dim} for term in draft.terms_on(dim))
    return only_masks_b and draft.tiles.get(dim, 0) % _SPARSE_STEP == 0


def _factor_dtype(draft, dtype, sparse):
    if dtype not in FLOATS:
        byte = draft.byte if draft.byte in ("i8", "u8") else None
        return byte or "i8" if sparse or byte and draft.chance(0.8) else dtype
    if draft.byte in FLOATS and draft.chance(0.8):
        return draft.byte
    return "f32" if not sparse and draft.detour(0.1 if draft.matrices else 0.5) else draft.half


def mma(draft, value, operands, dim, dtype, depth, exact, within=None):
    """Makes the factors with `value`, and gives a function from an accumulator, or none, to the product's text."""
    sparse = draft.sparse and not within and _may_be_sparse(draft, operands, dim) and draft.chance(0.85)
    dtype, along = _factor_dtype(draft, dtype, sparse), [draft.divided(dim, 2) if sparse else dim, dim]
    depths = [depth if draft.detour(0.5) else 0 for _ in operands]
    a, b = (value(draft.in_values({*own, k}), dtype, deep, exact) for own, k, deep in zip(operands, along, depths))
    if sparse:
        metadata = draft.tensor({*operands[0], draft.divided(dim, 32), *draft.some(draft.open_units)}, "i32", CODES)
        return lambda acc=None: f"wg.sparse_mma({a}, wg.read({metadata}), {b}, {acc})"
    options = f", dim={within or dim}"
    options += ", precision='tf32'" if dtype == "f32" and draft.chance(0.4) else ""
    return lambda acc=None: f"wg.mma({a}, {b}, {acc}{options})"
