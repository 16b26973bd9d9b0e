"""The formula level: a graph on whole tensors, with no loop and no write. Gradients are made here."""

from .formula import Formula
from .gradients import Differentiated, differentiate
from .tracing import trace_formula

__all__ = ["Differentiated", "Formula", "differentiate", "trace_formula"]
