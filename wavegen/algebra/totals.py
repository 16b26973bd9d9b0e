"""What holds in the rows where a total of masked weights is 0."""

from __future__ import annotations

from collections.abc import Callable

from wavegen.ir import Node, Value
from wavegen.ir.analysis import joined_by
from wavegen.ir.attributes import DIM, GROUP, KIND

from .bounds import Bounds, as_difference, contenders, unguarded, unrounded


def _masked_forms(value: Value, is_filler: Callable[[float | None], bool]) -> tuple[list[Value], set[Value]]:
    """The value, and what is left of it after each `where` that fills with a constant; and what their masks require."""
    forms, masks = [unrounded(value)], set[Value]()
    while (node := forms[-1].made_by("select")) and is_filler(node.inputs[2].constant):
        forms.append(unrounded(node.inputs[1]))
        masks.update(joined_by("and", node.inputs[0]))
    return forms, masks


def _sum_behind(total: Value) -> Node | None:
    """Normalising puts a masked sum under `where(any(mask), ..., 0)`, which is 0 only where the sum is."""
    forms, required = _masked_forms(total, lambda filler: filler == 0)
    fold = forms[-1].made_by("reduce")
    if not fold or fold[KIND] != "add" or len(fold.inputs) > 1:
        return None
    masks = _masked_forms(fold.inputs[0], lambda filler: filler == 0)[1]
    for anywhere in (each.made_by("reduce") for each in required):
        if not anywhere or anywhere.attrs != {**fold.attrs, "kind": "or"}:
            return None
        if not masks.issuperset(joined_by("and", anywhere.inputs[0])):
            return None
    return fold


def zero_with(total: Value) -> set[Value]:
    """The values that are 0 throughout a row in which the total is."""
    terms = [unrounded(fold.inputs[0])] if (fold := _sum_behind(total)) else []
    return {total, *(term for term in terms if Bounds().of(term)[0] >= 0)}


def counts_its_peak(total: Value, peak: Value) -> bool:
    """Whether one of its weights is 1, in each row whose maximum is finite and is not a constant."""
    if not (fold := _sum_behind(total)):
        return False
    weights, masks = _masked_forms(fold.inputs[0], lambda filler: filler == 0)
    power = weights[-1].made_by("exp", "exp2")
    difference = as_difference(power.inputs[0]) if power else None
    if not difference or unguarded(difference.shift) is not unguarded(peak):
        return False
    for contender, along in contenders(peak, "max"):
        forms, hidden = _masked_forms(contender, lambda filler: filler is not None)
        is_weighed = along == (fold[DIM], fold.get(GROUP)) and difference.x in forms and masks <= hidden
        if contender.constant is None and not is_weighed:
            return False
    return True
