"""The formulas of `examples/formulas`, as they are written there."""

from . import attention, layers, spellings
from .case import Row

_FORMULAS = [*attention.FORMULAS, *layers.FORMULAS]

CASES = [Row(formula) for formula in _FORMULAS]
TRAINING_CASES = [Row(formula, trains=True) for formula in _FORMULAS if formula.has_gradients]
ATTENTION_CASES = [Row(formula) for formula in (*attention.AT_ALL_SIZES, *spellings.FORMULAS)]
