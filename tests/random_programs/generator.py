"""Writes a random kernel from its writes backwards, so that no value is dead.

A value is asked for by its dims and dtype. Where it must be `exact`, it holds whole numbers or simple fractions, so
that comparisons and casts come out the same on every machine. No program depends on its tiles: a tiled loop only
folds into what it carries, and each term of its condition is a scalar or masks every fold.
"""

from . import accesses, bits, composed, formulas, groups, products, scans, takes
from .bounded import FLOATS
from .dims import is_divided, relative, undivided
from .draft import Draft
from .program import DTYPES


def generate(rng):
    return _Generator(Draft(rng)).program()


class _Generator(scans.DrawnScans):
    def __init__(self, draft):
        self.draft = draft
        self.budget = draft.pick(1, 2, 2, 3, 4, 5)  # of reductions, products and loops

    def program(self):
        for _ in range(self.draft.pick(1, 1, 2, 2, 3)):
            self.budget += 1
            self.statement(self.draft.pick(2, 3, 3, 4))
        return self.draft.finish()

    def dtype(self):
        draft = self.draft
        if draft.matrices:
            return draft.pick(
                *(("i32", "i32") if draft.byte in ("i8", "u8") else ("f32", draft.half)), draft.byte or draft.half
            )
        return draft.byte if draft.byte and draft.chance(0.5) else draft.pick(*DTYPES, *["i64"] * 3 * draft.large)

    def free_loops(self, dims):
        return [dim for dim in "KKKLLT" if dim not in self.draft.open_loops and self.draft.fits({*dims, dim})]

    # Statements.

    def statement(self, depth):
        draft = self.draft
        axes = {dim for term in draft.terms for dim in term}
        tiled = [undivided(dim) for dim in axes]
        if len(tiled) > len({*tiled}):
            draft.emit("pass")
            return
        axes |= {draft.perhaps_divided(dim) for dim in (*draft.grid, *draft.open_loops) if dim not in tiled}
        if "T" in axes and draft.chance(0.3):
            axes.remove("T")
        loops = self.free_loops(axes) if not draft.matrices or len(draft.in_values(axes)) < 2 else []
        if depth > 1 and loops and draft.chance(0.2):
            dim = draft.perhaps_divided(draft.pick(*loops))
            self.loop(dim, draft.in_values(axes), [], lambda: self.statement(depth - 1) or [])
            return
        while len(draft.in_values(axes)) < (2 if draft.matrices else draft.pick(0, 1, 2, 2, 3)):
            dim = draft.perhaps_divided(draft.pick(*"DEF"))
            if relative(dim, axes) or not draft.fits({*axes, dim}):
                break
            axes.add(dim)
        if draft.fits(axes):
            self.write(axes, depth)
        else:
            draft.emit("pass")

    def write(self, axes, depth):
        draft, dims, dtype = self.draft, self.draft.in_values(axes), self.dtype()
        if draft.chance(0.15):
            terms = self.terms(lambda: draft.pick(*sorted(axes)), dims) if axes else self.scalar_terms()
            draft.emit(f"@wg.when({' & '.join(text for text, _ in terms)})")
            with draft.function("_()", terms=[term for _, term in terms]):
                self.write(axes, depth)
            return
        if draft.chance(0.25 if draft.divides else 0.12):
            self.add(axes, draft.pick("f32", "f32", "f32", draft.half, "i32", "i64", *[draft.byte] * 3) or "f32", depth)
            return
        exact = dtype not in FLOATS or draft.chance(0.5)
        value = self.value(draft.some(dims) if draft.chance(0.08) else dims, dtype, depth, exact)
        if exact and dtype != "bool" and draft.chance(0.1):
            value = takes.found(draft, value, axes, dtype)
        draft.emit(accesses.write(draft, value, axes, dtype, exact))

    def add(self, axes, dtype, depth):
        """The value has each tiled dim, or is one workgroup's part of a sum along it, so nothing counts twice."""
        draft, dims = self.draft, self.draft.in_values(axes)
        split = [dim for dim in draft.grid if dim in dims and not draft.terms]
        if not split or draft.chance(0.5):
            kind = draft.pick("add", "add", "max", "min")
            draft.emit(accesses.atomic(draft, self.value(dims, dtype, depth), axes, dtype, kind))
            return
        dim = draft.pick(*split)
        if draft.chance(0.6) and (extra := self.whole_dim(dims, [dim], dims - {dim})):
            part, axes = self.mma([dims - {dim}, {extra}], dim, dtype, depth, True)(), {*axes, extra}
        else:
            part = f"wg.sum({self.value(dims, dtype, depth)}, dim={dim})"
        draft.emit(accesses.atomic(draft, part, axes - {dim}, dtype))

    def scalar_terms(self):
        return [(accesses.scalar_condition(self.draft), frozenset())]

    def terms(self, choose_dim, others):
        terms = []
        for _ in range(self.draft.pick(1, 1, 2)):
            dim = choose_dim()
            terms += self.scalar_terms() if self.draft.chance(0.2) else [accesses.term(self.draft, dim, others - {dim})]
        return terms

    def loop(self, dim, masked, initial, body, conditional=0.4):
        """`body` takes the carried values and gives the next. The condition may mention `dim` and `masked`."""
        draft, where, terms = self.draft, "", []
        if draft.chance(conditional):
            outer, draft.open_loops = draft.open_loops, [*draft.open_loops, undivided(dim)]
            terms = self.terms(lambda: dim, masked) if masked is not None else self.scalar_terms()
            draft.open_loops = outer
            where = f", where=lambda: {' & '.join(text for text, _ in terms)}"
        name, carried = draft.name("loop"), [draft.name("c") for _ in initial]
        draft.emit(f"@wg.iterate({undivided(dim)}, init=[{', '.join(initial)}]{where})")
        with draft.function(f"{name}({', '.join(carried)})", undivided(dim), [term for _, term in terms]):
            results = body(*carried)
            if initial and draft.detour(0.2):
                self.statement(1)
            draft.emit(f"return [{', '.join(results)}]")
        return [f"{name}[{place}]" for place in range(len(initial))]

    # Values.

    def value(self, dims, dtype, depth, exact=True):
        """The name of a value with exactly these dims and this dtype."""
        draft, dims, exact = self.draft, frozenset(dims), exact or dtype not in FLOATS
        known = [each for each in draft.variables if each.dims == dims and (each.exact or not exact)]
        if known and draft.chance(0.25):
            return f"{draft.pick(*known).name}.to(wg.{dtype})"
        weights = {self.leaf: 1}
        if depth > 0:
            weights |= {self.elementwise: 6, self.renamed: 1} | groups.choices(self, dims, dtype) | takes.choices(self)
            weights |= bits.choices(self, dims, dtype) | composed.choices(self, dims, dtype, exact)
        if depth > 0 and self.budget > 0 and dtype != "bool":
            heavy = (9 if draft.fast else 4) if draft.matrices and len(dims) == 2 else 1
            weights |= {self.reduction: 3, self.product: 2 * heavy, self.folded: 3 * heavy, self.recurrence: 1}
            weights |= {self.ranking: 2, self.best_of_loop: 1} | ({self.scan: 4} if self.scannable(dims) else {})
            weights |= {self.softmax: 3 * heavy} if not exact else {}
            weights |= {self.chained: 2 * heavy} if len(dims) == 2 and dtype in FLOATS else {}
        text = draft.weighted(weights)(dims, dtype, depth - 1, exact) or self.leaf(dims, dtype)
        return draft.remember(draft.let(f"({text}).to(wg.{dtype})"), dims, dtype, exact)

    def leaf(self, dims, dtype, *_):
        return formulas.leaf(self.draft, dims, dtype)

    def elementwise(self, *wanted):
        return formulas.elementwise(self.draft, self.value, *wanted)

    def mma(self, *wanted):
        return products.mma(self.draft, self.value, *wanted)

    def renamed(self, dims, dtype, depth, exact):
        names = {old: new for old, new in ("DF", "FD") if new in dims}
        if not names or any(is_divided(dim) and undivided(dim) in "DF" for dim in dims):
            return None
        source = self.value((dims - {*names.values()}) | {*names}, dtype, depth, exact)
        return f"wg.rename({source}, {{{', '.join(f'{old}: {new}' for old, new in names.items())}}})"

    def whole_dim(self, dims, *operands):
        """One to reduce along, or None. Each term that mentions it lies within an operand."""
        draft = self.draft
        choices = [
            dim
            for dim in map(draft.perhaps_divided, "DEF")
            if not relative(dim, dims) and all(draft.fits({*operand, dim}) for operand in operands)
            if all(any(term <= {*operand, dim} for operand in operands) for term in draft.terms_on(dim))
        ]
        return draft.pick(*choices) if choices else None

    def start(self, dims, dtype, depth, exact):
        """An `init` or an `acc`."""
        draft = self.draft
        if draft.chance(0.6):
            return draft.pick("0", "0", "0", "2") + (".0" if dtype in FLOATS else "")
        return self.value(draft.some(dims, 0.8), dtype, min(depth, 1), exact)

    def reduction(self, dims, dtype, depth, exact):
        if not (dim := self.whole_dim(dims, dims)):
            return None
        self.budget -= 1
        draft = self.draft
        source = "bool" if draft.chance(0.08) else dtype
        value = self.value(dims | {dim}, source, depth, exact)
        init = f", {self.start(dims, dtype, depth, exact)}" if draft.chance(0.5) else ""
        return f"wg.{draft.pick('sum', 'sum', 'max', 'min')}({value}{init}, dim={dim})"

    def product(self, dims, dtype, depth, exact):
        operands = products.split(self.draft, dims)
        if not (dim := self.whole_dim(dims, *operands)):
            return None
        self.budget -= 1
        acc = self.start(dims, dtype, depth, exact) if self.draft.chance(0.3) else None
        return self.mma(operands, dim, dtype, depth, exact)(acc)

    # Loops that carry values.

    def folded(self, dims, dtype, depth, exact):
        """Several folds of mixed rank in one loop, added up after it."""
        draft, dtype = self.draft, "f32" if dtype in FLOATS else dtype
        folds = []
        for own in (dims, *(draft.some(dims, 0.7) for _ in range(draft.pick(0, 0, 0, 1, 1, 2)))):
            is_product = draft.chance(0.85 if draft.matrices and len(own) == 2 else 0.25)
            folds.append((own, products.split(draft, own) if is_product else [own]))
        needed = [operand for _, operands in folds for operand in operands]
        loops = [dim for dim in self.free_loops(()) if all(draft.fits({*operand, dim}) for operand in needed)]
        if not loops:
            return None
        self.budget -= 1
        dim, masked = draft.pick(*loops), frozenset.intersection(*(draft.pick(*operands) for _, operands in folds))
        dim = draft.perhaps_divided(dim)
        initial = [self.start(own, dtype, depth, exact) for own, _ in folds]

        def body(*carried):
            return [self.fold(acc, operands, dim, dtype, depth, exact) for acc, (_, operands) in zip(carried, folds)]

        return " + ".join(self.loop(dim, masked, initial, body))

    def fold(self, acc, operands, dim, dtype, depth, exact):
        draft = self.draft
        inner = [other for other in self.free_loops(()) if all(draft.fits({*each, dim, other}) for each in operands)]
        if len(operands) == 2:
            if "T" in inner and draft.chance(0.1):
                return self.loop("T", None, [acc], lambda acc: [self.fold(acc, operands, dim, dtype, 0, exact)])[0]
            product = self.mma(operands, dim, dtype, depth, exact)
            return draft.let(draft.pick(*[product(acc)] * 4, f"{acc} + {product()}", f"{acc} - 2 * {product()}"))
        (dims,), kind = operands, draft.pick("sum", "sum", "max", "min")
        if inner and draft.chance(0.2):
            other = draft.pick(*inner)

            def both(acc):
                value = self.value(draft.in_values({*dims, dim, other}), dtype, depth - 1, exact)
                return [f"wg.{kind}(wg.{kind}({value}, dim={dim}), {acc}, dim={other})"]

            return self.loop(other, dims, [acc], both)[0]
        source = dtype if draft.chance(0.7) else "i32"
        value = self.value(draft.in_values({*dims, dim}), source, depth, True)
        if not draft.terms and not (draft.is_unit(dim) or is_divided(dim)) and draft.chance(0.1):
            twin = draft.twin(dim)
            value, dim = f"wg.rename({value}, {{{dim}: {twin}}})", twin
        outside = {"sum": "{1} + wg.sum({0}, dim={2})"}.get(kind, f"wg.{kind}imum({{1}}, wg.{kind}({{0}}, dim={{2}}))")
        inside = f"wg.{kind}({{0}}, {{1}}, dim={{2}})"
        neutral = kind == "sum" or source == dtype  # else the limit of an i32 would show in a step that runs on nothing
        return draft.let((outside if neutral and draft.chance(0.5) else inside).format(value, acc, dim))

    def chained(self, dims, dtype, depth, exact):
        """Products that feed others through elementwise ops, as in attention's backward pass."""
        draft = self.draft
        rows, columns = ({dim} for dim in sorted(dims, key=lambda dim: (dim not in draft.grid, dim)))
        loops = [dim for dim in self.free_loops(rows) if dim != "T" and draft.fits({*columns, dim})]
        if not loops:
            return None
        self.budget -= 1
        dim, count = draft.pick(*loops), draft.pick(1, 1, 2)
        scores = frozenset({*rows, dim})

        def body(*carried):
            heads = [draft.let(self.product(scores, "f32", 0, True) or self.leaf(scores, "f32"))]
            heads += [self.value(draft.some(scores, 0.8), "f32", draft.pick(0, 0, 1)) for _ in range(count)]
            results = []
            for acc in carried[:count]:
                form = (
                    draft.pick("{0}", *formulas.ARITHMETIC)
                    if exact
                    else draft.pick("wg.sigmoid({0}) * {1}", "{0} * 0.1")
                )
                left = draft.let(f"({form.format(heads[0], draft.pick(*heads))}).to(wg.{draft.half})")
                operands = draft.shuffled([left, self.value({*columns, dim}, draft.half, 0)])
                results.append(f"wg.mma({', '.join(operands)}, {acc}, dim={dim})")
            return results + [f"wg.{draft.pick('sum', 'max')}({heads[0]}, {acc}, dim={dim})" for acc in carried[count:]]

        initial = [self.start(dims, "f32", depth, exact) for _ in range(count)] + ["0.0"] * draft.pick(0, 0, 1)
        return " + ".join(self.loop(dim, frozenset(rows), initial, body))

    def recurrence(self, dims, dtype, depth, exact):
        """A loop with a tile of 1 may do anything with what it carries."""
        draft = self.draft
        if "T" in draft.open_loops:
            return None
        self.budget -= 1
        shapes = [dims, *([draft.some(dims, 0.8)] if draft.chance(0.5) else [])]
        initial = [self.value(own, dtype, 0) for own in shapes]

        def body(*carried):
            for name, own in zip(carried, shapes):
                draft.remember(name, own, dtype, exact)
            steps = [f"({name} + {self.value(own, dtype, depth, exact)})" for name, own in zip(carried, shapes)]
            least = 1 if dtype.startswith("u") else -9
            results = [draft.let(f"wg.maximum(wg.minimum({step}, 9), {least})") for step in steps]
            return [carried[-1], results[0]] if shapes == [dims, dims] and draft.chance(0.5) else results

        return " + ".join(self.loop("T", None, initial, body, conditional=0.2))

    def softmax(self, dims, dtype, depth, _):
        """Online: a running peak rescales a sum, and maybe a product."""
        draft = self.draft
        columns = frozenset(draft.shuffled(dims - {"M"})[:1] if draft.chance(0.85) else ())
        rows = dims - columns
        loops = [dim for dim in self.free_loops(rows) if dim != "T" and draft.fits({*columns, dim})]
        if not loops:
            return None
        self.budget -= 1
        dim, exp = draft.pick(*loops), draft.pick("wg.exp", "wg.exp", "wg.exp2")

        def body(peak, total, acc):
            make = self.product if draft.chance(0.8) else self.elementwise
            scores = make(rows | {dim}, "f32", depth - 1, True) or self.leaf(rows | {dim}, "f32")
            scale = draft.pick("0.125", "0.125", "-0.25", draft.scalar(draft.pick(0.125, -0.125)))
            bias = f" + {self.value(draft.some(rows) | {dim}, 'f32', 0)}" if draft.chance(0.2) else ""
            scores = draft.let(f"({scores}) * {scale}{bias}")
            new = draft.let(f"wg.max({scores}, {peak}, dim={dim})")
            p, alpha = draft.let(f"{exp}({scores} - {new})"), draft.let(f"{exp}({peak} - {new})")
            half = draft.half if draft.chance(0.9) else "f32"
            values = self.value(columns | {dim}, half, depth - 1 if draft.chance(0.2) else 0)
            return [
                new,
                f"wg.sum({p}, {total} * {alpha}, dim={dim})",
                f"wg.mma({p}.to(wg.{half}), {values}, {acc} * {alpha}, dim={dim})",
            ]

        _, total, acc = self.loop(dim, rows, [draft.pick("-1e30", "-1e30", "-20.0"), "0.0", "0.0"], body, 0.6)
        return f"{acc} / wg.maximum({total}, 0.5)"
