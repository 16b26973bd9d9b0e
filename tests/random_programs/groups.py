"""Random uses of groups: values that repeat over them, and reductions and products within them."""

from . import accesses, products
from .dims import divisor_of, is_divided, undivided
from .formulas import ARITHMETIC


def choices(generator, dims, dtype):
    """The ways to make a value with these dims, and their weights."""
    draft = generator.draft
    if not (draft.divides and (dims or draft.open_units)):
        return {}
    found = {lambda *wanted: _repeated(generator, *wanted): 7}
    if generator.budget > 0 and dtype != "bool" and any(map(is_divided, dims)):
        found[lambda *wanted: _within_groups(generator, *wanted)] = 25
    return found


def _repeated(generator, dims, dtype, depth, exact):
    """Groups that are only read may be longer than a tile, even one of 1."""
    draft = generator.draft
    dim = draft.pick(*sorted(dims), *draft.open_units)
    length = divisor_of(dim) * draft.pick(2, 2, 4, 8, 16, 32, 128)
    coarse = draft.divided(undivided(dim), length)
    if draft.is_unit(dim):
        other = f"wg.read({draft.tensor({*draft.some(dims), coarse}, dtype)})"
    elif length > min(draft.tiles.get(undivided(dim), 32), 32):
        other = accesses.read(draft, draft.some(dims - {dim}) | {coarse}, dtype)
    else:
        other = generator.value(dims - {dim} | {coarse}, dtype, depth + 1, exact)
        if draft.chance(0.3):
            return f"wg.full([{dim}], {other})"
    own = generator.value(dims, dtype, depth - 1, exact)
    return draft.pick(*(["{0} ^ {1}"] if dtype == "bool" else ARITHMETIC)).format(*draft.rng.sample([own, other], 2))


def _within_groups(generator, dims, dtype, depth, exact):
    draft = generator.draft
    coarse = draft.pick(*sorted(filter(is_divided, dims)))
    full, length, others = undivided(coarse), divisor_of(coarse), dims - {coarse}
    dim = draft.divided(full, length // 2) if length > 2 and draft.chance(0.2) else full
    terms = [{each for each in term if undivided(each) != full} for term in draft.terms_on(dim)]
    operands = products.split(draft, others) if draft.chance(0.6 if draft.matrices else 0.25) else [others]
    lent = set().union(*terms)  # terms that are finer than the operands count together
    if not (draft.fits({*others, dim}) and any(lent <= operand for operand in operands)):
        return None
    generator.budget -= 1
    start = generator.start(dims, dtype, depth, exact) if draft.chance(0.4) else None
    if len(operands) == 2:
        return generator.mma(operands, dim, dtype, depth, exact, f"{full} % {length}")(start)
    value = generator.value(others | {dim}, dtype, depth, exact)
    return f"wg.{draft.pick('sum', 'sum', 'max', 'min')}({value}, {start}, dim={full} % {length})"
