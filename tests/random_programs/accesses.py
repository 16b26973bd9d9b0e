"""Random reads, writes and conditions. Each function gives source text."""

BEFORE_WRITING = range(-9, 10)  # no input has these values, so `read` never takes an output


def read(draft, dims, dtype, values=range(-3, 4), units=()):
    """A read with exactly these dims, of a new tensor or one that the kernel has already."""
    axes = {*dims, *units, *draft.some(draft.open_units, 0.7)}
    known = [
        name
        for name, tensor in draft.tensors.items()
        if tensor.dtype == dtype and draft.in_values(tensor.dims) == dims
        if {*units} <= {*tensor.dims} <= {*dims, *draft.open_units} and tensor.values == values
    ]
    if known and draft.chance(0.2):
        return f"wg.read({draft.pick(*known)})"
    at = {}
    for dim in sorted(axes):
        if draft.chance(0.3) if draft.is_unit(dim) else draft.detour(0.2):
            axes.remove(dim)
            at[draft.new_dim(max(draft.sizes[dim] + draft.pick(0, 0, 8, -3), 0))] = _position(draft, dim, dims)
    if draft.chance(0.05):
        at[draft.new_dim(3)] = draft.pick("0", "2", "3", draft.scalar(draft.pick(1, 1, -1, 2**32 + 1)))
    if dims and draft.chance(0.03):
        diagonal = draft.pick(*sorted(dims))
        at[draft.new_dim(min(draft.sizes[diagonal], 24))] = draft.index(diagonal)
    return f"wg.read({draft.tensor({*axes, *at}, dtype, values)}{_at(at)})"


def _at(at):
    return ", at={" + ", ".join(f"{dim}: {position}" for dim, position in at.items()) + "}" if at else ""


def indices(draft, dims, size):
    dtype = (
        "i8" if draft.byte and size < 120 else "i64" if draft.large else draft.pick("i32", "i32", "i64", "i16", "u32")
    )
    return f"wg.read({draft.tensor(dims, dtype, range(-2, size + 3))})"


def _through_large(draft, index):
    """A position of its own for each index, by way of numbers that need 64 bits."""
    large, operand = draft.large_number(), draft.large_operand
    match draft.pick("back", "back", "away", "scaled", "some", "wrapped", "sized"):
        case "back":
            return f"({index} + {operand(large + draft.pick(0, 3, -8))} - {operand(large)})"
        case "away":
            return f"({index} + {operand(large)})"
        case "scaled":
            return f"(({index} * {operand(10**9)} + {operand(large)}) // 10**9 - {operand(large // 10**9)})"
        case "wrapped":
            return f"(({index}.to(wg.i32) + {operand(2**31 - 20)}).to(wg.i64) - {operand(2**31 - 20)})"
        case "sized":
            return f"(({index} + {operand(2**26)}) * (wg.size(D) * 64) // (wg.size(D) * 64) - {2**26})"
    return f"({index} + {index} % 2 * {operand(2**32)})"


def _position(draft, dim, dims):
    """Any place that depends on `dim`, in range or not."""
    index, size = draft.index(dim), draft.sizes[dim]
    if draft.large and draft.chance(0.5):
        return _through_large(draft, index)
    match draft.pick("offset", "offset", "scalar", "start", "group", "wrap", "reverse", "stride", "gather", "skew"):
        case "offset":
            return f"{index} + {draft.pick(1, -1, 8, -16, 5)}"
        case "scalar":
            return f"{index} + {draft.scalar(draft.pick(0, 3, -8, 16))}"
        case "start":
            return f"{index} + {indices(draft, draft.some(draft.open_units), 4)}"
        case "group":
            return f"{index} // {draft.pick(2, 3, 4)}"
        case "wrap":
            return f"({index} - 2) % {draft.pick(4, 7, 16)}"
        case "reverse":
            return f"{draft.size(dim)} - 1 - {index}"
        case "stride":
            return f"2 * {index} - 3"
        case "gather":
            return indices(draft, {dim, *draft.some(dims, 0.2)}, size)
    return f"{index} {draft.pick('+', '-')} {draft.index(draft.pick(*sorted(dims | {dim})))}"


def read_back(draft, dims, dtype):
    """A read of what this workgroup may have written, or None. Only along whole dims may it look elsewhere."""
    names = [
        name
        for name in draft.written
        if draft.in_values(axes := draft.tensors[name].dims) == dims and {*axes} <= {*dims, *draft.open_units}
    ]
    if not names:
        return None
    moved = draft.some(dims & set("DEF"), 0.3)
    at = {dim: draft.pick(f"wg.index({dim}) + 1", f"wg.size({dim}) - 1 - wg.index({dim})") for dim in sorted(moved)}
    return f"wg.read({draft.pick(*names)}{_at(at)}).to(wg.{dtype})"


def write(draft, value, axes, dtype, exact):
    """To a place of its own for each position along `axes`. Only exact values may be read back."""
    same = [name for name in draft.written if {*draft.tensors[name].dims} == axes]
    if same and exact and draft.chance(0.3):
        return f"wg.write({value}, {draft.pick(*same)})"
    at, plain = {}, set(axes)
    for dim in [dim for dim in sorted(axes) if draft.detour(0.12)]:
        index = draft.index(dim)
        plain.remove(dim)
        at[draft.new_dim(draft.sizes[dim] + draft.pick(0, 8))] = draft.pick(
            f"{index} + 8",
            f"{index} - 3",
            f"{draft.size(dim)} - 1 - {index}",
            f"2 * {index}",
            f"{index} ^ 1",
            f"{index} + {draft.scalar(draft.pick(0, 2, -1))}",
            *([_through_large(draft, index)] * 6 if draft.large else []),
        )
    name = draft.tensor({*plain, *at}, dtype, BEFORE_WRITING, written=True)
    if at or not exact:
        return f"wg.write({value}, {name}{_at(at)})"
    draft.written.append(name)
    if dtype != "bool" and draft.chance(0.15):
        return f"wg.write(wg.read({name}) + {value}, {name})"
    return f"wg.write({value}, {name})"


def atomic(draft, value, axes, dtype, kind="add"):
    """Positions may meet, and the destination may lack any of `axes`."""
    plain, at = set(draft.some(axes, 0.7)), {}
    for dim in sorted(draft.some(plain, 0.2)):
        plain.remove(dim)
        at[draft.new_dim(draft.sizes[dim])] = _position(draft, dim, draft.in_values(axes))
    return f"wg.atomic_{kind}({value}, {draft.tensor({*plain, *at}, dtype, BEFORE_WRITING, written=True)}{_at(at)})"


def scalar_condition(draft):
    choices = [f"(wg.index({dim}) {draft.pick('!=', '>=', '<=')} 1)" for dim in draft.open_units]
    match draft.pick("argument", "read", *choices):
        case "argument":
            return draft.scalar(draft.chance(0.7))
        case "read":
            return read(draft, frozenset(), "bool", range(0, 3))
        case text:
            return text


def term(draft, dim, others):
    """One term of a condition that mentions `dim` and some of `others`: its text, and its dims."""
    others = draft.some(others, 0.6)
    dims, size = draft.in_values({dim, *others}), draft.sizes[dim]
    kind = draft.weighted({"affine": 6, "lengths": 2, "mask": 4, "pattern": 1} | ({"affine": 15} if draft.fast else {}))
    if kind == "mask":
        return read(draft, dims, "bool", draft.pick(range(-1, 2), range(-8, 2), range(0, 4)), {dim} - dims), dims
    index = draft.index(dim)
    if kind == "lengths":
        lengths = indices(draft, {*others, *draft.some(set(draft.open_units) - {dim})}, size)
        return f"({index} {draft.pick('<', '<', '>=', '<=')} {lengths})", dims
    slope = draft.pick(1, 1, 1, 1, 2, 3, -1, -2)
    parts = [_multiple(draft, other, slope) for other in sorted(others)]
    middle = slope * draft.rng.randint(0, size) if not others else draft.pick(0, 0, 1, -1, 20, -40)
    parts.append(draft.pick(str(middle), str(middle), draft.scalar(middle)))
    if others and draft.chance(0.2):
        parts.append(f"{draft.size(dim)} - {draft.size(draft.pick(*sorted(others)))}")
    left, right = f"{slope} * {index}", " + ".join(parts)
    if draft.large and draft.chance(0.7):
        left, right = _enlarged(draft, left, right)
    if kind == "pattern":
        return draft.pick(f"(({left} + {right}) % 5 != 0)", f"(({left} <= {right}) | ({index} < 2))"), dims
    return f"{draft.pick('', '', '', '~')}({left} {draft.pick('<=', '<=', '<', '>', '>=', '>=', '==')} {right})", dims


def _enlarged(draft, left, right):
    """The two sides of a comparison, with numbers that need 64 bits."""
    large, operand = draft.large_number(), draft.large_operand
    right = f"wg.full([], {right}).to(wg.i64)"  # it may be an i32 scalar alone
    match draft.pick("both", "one", "scaled", "clock", "wrapped"):
        case "both":
            return f"{left} + {operand(large)}", f"{right} + {operand(large)}"
        case "one":
            return left, f"{right} + {operand(large)}"
        case "scaled":
            return f"{left} * {2**33}", f"{right} * {operand(2**33)}"
        case "wrapped":
            bits = draft.pick(32, 64)
            return [f"({side}).to(wg.i{bits}) + {operand(2 ** (bits - 1) - 20)}" for side in (left, right)]
    return left, f"({operand(large)} + {right} * 10**9) // 10**9 - {operand(large // 10**9)}"


def _multiple(draft, dim, slope):
    index = draft.index(dim)
    forms = [f"{index} // 16 * 16", f"{index} // 3", f"wg.minimum({index}, 40)", f"wg.maximum(2 * {index}, 9)"]
    return f"{draft.pick(slope, slope, slope, 1, 2, -1)} * ({draft.pick(*forms) if draft.chance(0.25) else index})"
