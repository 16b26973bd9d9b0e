"""What a saved kernel asks of its arguments."""

from __future__ import annotations

from dataclasses import dataclass

from wavegen.ir.source import Parameter


@dataclass(frozen=True)
class Contract:
    """Its tensors are dense and row-major. All else about a length is free."""

    name: str
    parameters: tuple[Parameter, ...]  # the kernel's, with their dtypes, and none for a tensor passed as None
    written: frozenset[str]
    same_as: dict[str, str]  # a tensor that is updated in place, and the earlier one that stands for it
    sizes: dict[str, int]  # that are compiled in
    multiples: dict[str, int]  # what a dim's length must be a multiple of
    size_limit: int  # every length is below it
    element_limits: dict[str, int]  # the most elements of each tensor that has 32-bit offsets

    @property
    def tensors(self) -> dict[str, Parameter]:
        return {each.name: each for each in self.parameters if each.kind == "memory" and each.dtype is not None}

    @property
    def inputs(self) -> list[Parameter]:
        """Those of the module's function."""
        tensors = self.tensors.keys() - self.same_as.keys()
        return [each for each in self.parameters if each.kind != "memory" or each.name in tensors]

    @property
    def results(self) -> list[Parameter]:
        written = {self.same_as.get(name, name) for name in self.written}
        return [each for each in self.inputs if each.name in written]
