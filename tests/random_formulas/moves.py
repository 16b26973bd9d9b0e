"""What a random function's next lines may be. Each move takes the draft and a float value, and gives a new one."""

from .named import Dim, Unfit

_UNARY = (
    *("-{x}", "wg.abs({x})", "{x} * {x}", "{x} ** 2", "{x} * 0.5", "{x} * scale", "{x} / 3", "1 - {x}", "{x} * 1e-7"),
    *("wg.tanh({x})", "wg.sigmoid({x})", "wg.erf({x})", "wg.sin(wg.tanh({x}))", "wg.cos(wg.tanh({x}))"),
    *("wg.exp(wg.minimum({x}, 2))", "wg.exp2(-wg.abs({x}))", "wg.expm1(wg.tanh({x}))", "wg.maximum({x}, 0)"),
    *("wg.log({x} * {x} + 1)", "wg.log2(wg.abs({x}) + 2)", "wg.log1p(wg.abs({x}))", "wg.rsqrt({x} * {x} + 0.5)"),
    *("wg.sqrt(wg.abs({x}) + 1)", "{x} * wg.sigmoid({x})", "wg.detach({x}) * {x}", "{x} + wg.floor({x})", "{x} * 30"),
    *("{x}.to(wg.bf16)", "{x}.to(wg.f16)", "{x}.to(wg.f32)", "wg.detach({x}).to(wg.f8e5m2).to(wg.f32) + {x}"),
)
_BINARY = (
    *("{x} + {y}", "{x} - {y}", "{x} * {y}", "{y} * {x} + {x}", "{x} / (wg.abs({y}) + 1)", "wg.maximum({x}, {y})"),
    *("wg.minimum({x}, {y})", "wg.where({x} > {y}, {x}, {y} * 2)", "{x} * wg.detach({y})", "{x} * {y} + {y} * 0"),
)
_REDUCTIONS = (
    *("wg.sum({x}, dim={d})",) * 3,
    *("wg.max({x}, dim={d})", "wg.min({x}, dim={d})", "wg.mean({x}, dim={d})", "wg.logsumexp({x}, dim={d})"),
    *("wg.sum({x}, 1.5, dim={d})", "wg.max({x}, 0.25, dim={d})", "wg.sum({x} > 0, dim={d}).to(wg.f32)"),
)
_DEPENDENT = (
    "{x} - wg.mean({x}, dim={d})",
    "{x} * wg.rsqrt(wg.mean({x} * {x}, dim={d}) + 0.01)",
    "wg.mean(({x} - wg.mean({x}, dim={d})) ** 2, dim={d})",
    "{x} / wg.max(wg.abs({x}), dim={d})",
    "{x} / (wg.sum(wg.abs({x}), dim={d}) + 1)",
    "{x} - wg.logsumexp({x}, dim={d})",
    "{x} / (wg.max(wg.where({x} > 0, wg.sum({x} < 1, dim={d}), 1), dim={d}).to(wg.f32) + 1)",
    "wg.where({x} == wg.max({x}, dim={d}), {x}, 0.0)",
    "({x} - wg.min({x}, dim={d})) * wg.max({x}, dim={d})",
    "wg.sigmoid({x}) / (wg.sum(wg.sigmoid({x}), dim={d}) + 1)",
    "wg.sum(wg.sigmoid({x}) * wg.tanh(wg.sum({x}, dim={d})), dim={d})",
)
_PEAKS = (
    *("wg.max({x}, dim={d})",) * 6,
    *("wg.detach(wg.max({x}, dim={d}))", "wg.max({x}, -200.0, dim={d})", "wg.maximum(wg.max({x}, dim={d}), {row})"),
    "wg.where(wg.max({x}, dim={d}) == -inf, 0.0, wg.max({x}, dim={d}))",
)
_WEIGHTS = (
    *("wg.exp({x} - {peak})",) * 5,
    *("wg.exp2(({x} - {peak}) * 1.442695)", "wg.exp2({x} * 0.75 - {peak} * 0.75)", "wg.exp(({x} - {peak}) / 2)"),
    *("wg.exp(({x} - {peak}) * scale)", "wg.exp(-({peak} - {x}))", "wg.exp({x} - {peak} + wg.tanh({row}))"),
    *("wg.exp(wg.min(-{x}, dim={d}) - -{x})", "wg.exp({x} - {peak}) * wg.exp({x} - {peak})"),
    *("wg.exp(({x} - {peak}) * wg.sigmoid({row}))", "wg.where({mask}, wg.exp({x} - {peak}), 0.0)"),
)
_TOTALS = (
    *("wg.sum({w}, dim={d})",) * 6,
    *("wg.sum({w}, dim={d}) + wg.exp({row} - {peak})", "wg.sum({w}, 1.0, dim={d})", "wg.detach(wg.sum({w}, dim={d}))"),
    *("wg.maximum(wg.sum({w}, dim={d}), 1e-6)", "wg.where(wg.sum({w}, dim={d}) == 0, 1.0, wg.sum({w}, dim={d}))"),
)
_SHARES = (
    *("{w} / {total}",) * 3,
    *("{w} * (1 / {total})", "{w}", "{w} * wg.rsqrt({total})", "wg.exp({x} - ({peak} + wg.log({total})))"),
    *("wg.softmax({x}, dim={d})", "wg.exp({x} - wg.logsumexp({x}, dim={d}))", "wg.where({mask}, {w} / {total}, 0.0)"),
)
_USES = (
    *("wg.sum({p} * {y}, dim={d})", "wg.sum({p} * {p}, dim={d})", "wg.sum({p} * wg.log({p} + 0.001), dim={d})"),
    *("wg.sum({w} * wg.tanh({w}), dim={d})", "wg.sum(wg.where({w} > 0.3, {p}, 0.0), dim={d})", "wg.max({p}, dim={d})"),
    *("wg.sum({p} * {x}, dim={d})", "wg.log({total}) + {peak}", "wg.sum({p} / (1 + {p}), dim={d})", "{p}", "{p}"),
)
_MASKED = (
    *("wg.where({mask}, {x}, -inf)", "wg.where({mask}, {x}, 0.0)", "{x} * {mask}", "wg.where({mask}, 0.0, {x})"),
    *("wg.where({mask}, -inf, {x})", "{x} + wg.where({mask}, 0.0, -inf)", "wg.where({mask}, {x}, -1e4)"),
)
_CONDITIONS = (
    *("wg.index({a}) <= wg.index({b})", "wg.index({a}) < wg.index({b})", "wg.index({a}) > wg.index({b}) + 2"),
    *(
        "wg.abs(wg.index({a}) - wg.index({b})) < 4",
        "wg.index({a}) // 4 == wg.index({b}) // 4",
        "wg.index({a}) % 3 != 1",
    ),
    *("wg.index({a}) >= wg.size({a}) - 3", "wg.index({a}) != wg.index({b})"),
    "wg.random(7, wg.index({a}), wg.index({b})) < 0.7",
)
_POSITIONS = (
    *("wg.index({a})", "wg.index({a}) + 2", "wg.index({a}) - 1", "wg.index({a}) + 1", "wg.index({a}) ^ 1", "2", "-1"),
    *("wg.size({d}) - 1 - wg.index({a})", "wg.index({a}) // 2", "wg.index({a}) // 3", "wg.index({a}) * 2"),
    *("wg.index({a}) - wg.index({b})", "wg.index({a}) + wg.index({b})", "wg.index({a}) % 3", "wg.index({a}) // 2 + 1"),
    "wg.minimum(wg.maximum(wg.index({a}) - wg.index({b}), -2), 2) + 2",
)


def condition(draft, x, dim):
    rng, other = draft.rng, draft.some_dim(x, 0.8)
    kind = rng.randrange(10)
    if kind < 5:
        a, b = rng.sample([dim, other], 2)
        return f"({rng.choice(_CONDITIONS).format(a=a, b=b)})"
    if kind < 7:
        return draft.read([dim, other][: rng.choice([1, 2, 2])], "bool", range(-1, 3))
    if kind == 7:
        return f"(wg.index({dim}) < {draft.read([other], 'i64', range(draft.run.size(dim) + 2))})"
    return f"({rng.choice(['', '~'])}{condition(draft, x, dim)} {rng.choice('&&|')} {condition(draft, x, dim)})"


def position(draft, x, dim):
    rng = draft.rng
    a, b = (dim if rng.random() < 0.4 else draft.some_dim(x, 0.3) for _ in "ab")
    if rng.random() < 0.25:
        return draft.read([a, b][: rng.randint(1, 2)], "i64", range(-1, draft.run.size(dim) + 1))
    return rng.choice(_POSITIONS).format(a=a, b=b, d=dim)


def _positions(draft, x, dims):
    chosen = draft.rng.sample(dims, min(len(dims), draft.rng.choice([1, 1, 1, 2])))
    return "{" + ", ".join(f"{dim}: {position(draft, x, dim)}" for dim in chosen) + "}"


def _folded(draft, x):
    """A dim to reduce, or its groups."""
    dim = draft.some_dim(x, 0.97)
    return f"{dim.name} % {draft.rng.choice([2, 4, 16])}" if draft.rng.random() < draft.grouping else dim


def unary(draft, x):
    return draft.let(draft.rng.choice(_UNARY).format(x=x))


def binary(draft, x):
    return draft.let(draft.rng.choice(_BINARY).format(x=x, y=draft.partner(x)))


def reduction(draft, x):
    return draft.let(draft.rng.choice(_REDUCTIONS).format(x=x, d=_folded(draft, x)))


def dependent(draft, x):
    return draft.let(draft.rng.choice(_DEPENDENT).format(x=x, d=_folded(draft, x)))


def masked(draft, x):
    dim = draft.some_dim(x)
    x = draft.let(draft.rng.choice(_MASKED).format(x=x, mask=condition(draft, x, dim)))
    return draft.let(draft.rng.choice(_REDUCTIONS).format(x=x, d=dim)) if draft.rng.random() < 0.5 else x


def weighted(draft, x):
    """A softmax in some spelling, or a near miss of one, and a use of it."""
    rng, dim = draft.rng, draft.some_dim(x)
    parts = {"d": dim, "mask": draft.let(condition(draft, x, dim))}
    parts["row"] = draft.floats([each for each in draft[x].dims if each != dim and rng.random() < 0.7])
    parts["x"] = draft.let(rng.choice([*_MASKED[:1] * 3, *_MASKED[4:], *["{x}"] * 4]).format(x=x, **parts))
    for name, spellings in (("peak", _PEAKS), ("w", _WEIGHTS), ("total", _TOTALS), ("p", _SHARES)):
        parts[name] = draft.let(rng.choice(spellings).format(**parts))
    if rng.random() < 0.45:
        result = product(draft, parts["p"], dim)
        return draft.let(f"{result} / {parts['total']}") if rng.random() < 0.2 else result
    return draft.let(rng.choice(_USES).format(y=draft.partner(x), **parts))


def product(draft, x, dim=None):
    rng, dim = draft.rng, dim or draft.some_dim(x)
    dtype = rng.choice([draft.dtype, draft.dtype, draft[x].dtype])
    earlier = [name for name in draft.pool if dim in draft[name].dims]
    if earlier and rng.random() < 0.25:
        y = rng.choice(earlier)
    else:
        batch = [each for each in draft[x].dims if each != dim and rng.random() < 0.25]
        y = draft.floats([*batch, *(draft.some_dim(x, 0) for _ in range(rng.choice([0, 1, 1, 1, 1, 2]))), dim])
    if dim not in draft[x].dims or dim not in draft[y].dims:
        raise Unfit
    along = f"{dim.name} % 16" if rng.random() < draft.grouping / 2 else dim
    a, b = rng.sample([f"{x}.to(wg.{dtype})", f"{y}.to(wg.{dtype})"], 2)
    return draft.let(f"wg.mma({a}, {b}, dim={along}){rng.choice(['', '', ' * scale', ' * 0.25'])}")


def other_product(draft, x):
    """Of integers, or of 8-bit floats."""
    dim, y = draft.some_dim(x), draft.partner(x)
    if dim not in draft[x].dims or dim not in draft[y].dims:
        raise Unfit
    spelling = draft.rng.choice(["({} > 0).to(wg.i64)", "wg.tanh({}).to(wg.f8e5m2)"])
    return draft.let(f"wg.mma({spelling.format(x)}, {spelling.format(y)}, dim={dim}).to(wg.f32) * {y}")


def spread(draft, x):
    return draft.let(f"wg.full([{draft.some_dim(x, 0)}], {x})")


def two_products(draft, x):
    dim = draft.some_dim(x)
    return draft.let(f"{product(draft, x, dim)} {draft.rng.choice('+-*')} {product(draft, unary(draft, x), dim)}")


def gather(draft, x):
    dims = [draft.some_dim(x, 0.6) for _ in range(draft.rng.randint(1, 3))]
    name = draft.tensor(dims)
    y = draft.let(f"wg.read({name}, at={_positions(draft, x, draft.tensors[name].dims)})")
    return draft.let(draft.rng.choice(_BINARY[:4]).format(x=x, y=y))


def take(draft, x):
    if not draft[x].dims:
        raise Unfit
    return draft.let(f"wg.take({x}, at={_positions(draft, x, draft[x].dims)})")


def rename(draft, x):
    old = draft.some_dim(x)
    sizes = draft.run.sizes
    alike = [Dim(name) for name in sizes if name != old.name and sizes[name] == sizes[old.name]]
    if not alike or old.divisor > 1:
        raise Unfit
    new = draft.rng.choice(alike)
    y = draft.let(f"wg.rename({x}, {{{old}: {new}{f', {new}: {old}' if new in draft[x].dims else ''}}})")
    shared = [dim for dim in draft[x].dims if dim in draft[y].dims]
    if shared and draft.rng.random() < 0.5:
        return draft.let(f"wg.mma({x}, {y}, dim={draft.rng.choice(shared)})")
    return draft.let(draft.rng.choice(_BINARY).format(x=x, y=y))


def scan(draft, x):
    rng, dim = draft.rng, draft.some_dim(x)
    along = f"dim={dim}{rng.choice(['', ', reverse=True'])}"
    if rng.random() < 0.15:
        return draft.let(f"{x} - wg.scan(wg.{rng.choice(['maximum', 'minimum'])}, wg.detach({x}), {along})")
    if rng.random() < 0.1:
        return draft.let(f"{x} * wg.cumsum({x} > 0, {along}).to(wg.f32)")
    decay = rng.choice(["", ", decay=0.5", f", decay=wg.sigmoid({draft.partner(x)})"])
    y = draft.let(f"wg.cumsum({x}, {along}{decay})")
    if rng.random() < 0.3:
        y = draft.let(f"wg.take({y}, at={{{dim}: wg.index({dim}) {rng.choice('+-')} 1}})")
    return y


def ranking(draft, x):
    rng, dim = draft.rng, draft.some_dim(x)
    if rng.random() < 0.5:
        place = draft.let(f"wg.{rng.choice(['argmax', 'argmin'])}({x}, dim={dim})")
    else:
        into = rng.choice([dim, draft.some_dim(x, 0), draft.some_dim(x, 0)])
        if into.divisor > 1 or dim.divisor > 1:
            raise Unfit
        best, place = (draft.let(f"wg.topk({x}, dim={dim}, into={into})[{at}]") for at in (0, 1))
        if rng.random() < 0.2:
            return draft.let(f"wg.where({x} >= wg.take({best}, at={{{into}: wg.size({into}) - 1}}), {x}, 0.0)")
        if rng.random() < 0.6:
            return best
    y = rng.choice([x, draft.partner(x)])
    return draft.let(f"wg.take({y}, at={{{dim}: {place}}})" if dim in draft[y].dims else f"{place}.to(wg.f32) * {y}")


MOVES = {unary: 4, binary: 4, reduction: 3, dependent: 3, masked: 2, weighted: 5, product: 5, two_products: 1}
MOVES |= {gather: 1.5, take: 2, rename: 1.5, scan: 2, ranking: 1.5, other_product: 0.5, spread: 1}
