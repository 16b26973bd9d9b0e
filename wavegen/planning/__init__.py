"""Turns a formula into ordinary kernels. It knows algebra and costs, and no formula."""

from .plan import Plan
from .planner import plan, size_classes
from .sketch import Limits

__all__ = ["Limits", "Plan", "plan", "size_classes"]
