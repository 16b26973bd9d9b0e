"""Each stage's text, and the line of Python that each of its lines comes from."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from wavegen import planning
from wavegen.codegen import build, emit_mlir
from wavegen.functions.compiled import CompiledFunction
from wavegen.ir import Block, Graph, Location, Program, print_graph
from wavegen.ir.printer import located_lines
from wavegen.runtime.calling.variant import Variant

STAGES = ("graph", "scheduled", "expanded", "mlir", "asm")
PLAN = "plan"  # of a function, with its formula and its kernels
REMARKS = "remarks"  # `show` takes it as a stage, though it is no form of the kernel

Listing = list[tuple[str, Location | None]]

_PLANNER = os.path.join(os.path.dirname(planning.__file__), "")
_NUMBERED = "numbered"
_INSTRUCTION = re.compile(r"\s+[a-z@{}]")


def stage_text(variant: Variant, stage: str) -> str:
    """It runs no pass that the stage does not need, so a graph shows even if it cannot be scheduled."""
    if stage == "asm":
        return variant.asm()
    if stage == "mlir":
        return emit_mlir(variant.stages().program, variant.target, variant.launcher_name)
    return print_graph(_graph(variant, stage))


def listing(variant: Variant, stage: str) -> Listing:
    """What the planner adds to a function's kernel comes from no line of the user's."""
    return [(line, None if at and at.file.startswith(_PLANNER) else at) for line, at in _located(variant, stage)]


def _located(variant: Variant, stage: str) -> Listing:
    if stage in ("mlir", "asm"):
        lines = stage_text(variant, stage).splitlines()  # first, so that an error has the user's line
        return _mlir(variant, lines) if stage == "mlir" else _assembly(variant, lines)
    return [(line, origin) for text, origin in located_lines(_graph(variant, stage)) for line in text.split("\n")]


def formula_listing(planned: CompiledFunction) -> Listing:
    """Its heading names the tensors, where a kernel's has nothing."""
    _, *body = located_lines(planned._formula.graph)
    return [(planned.formula.partition("\n")[0], None), *body]


def plan_listings(planned: CompiledFunction, variants: Sequence[Variant]) -> list[Listing]:
    """The plan, and then each kernel as it was traced, which shows its loops and how it rescales what they carry."""
    return [[(line, None) for line in str(planned).splitlines()], *(listing(each, "graph") for each in variants)]


def _graph(variant: Variant, stage: str) -> Graph:
    return variant.traced.graph if stage == "graph" else getattr(variant.stages(), stage)


def _numbered(program: Program) -> tuple[Program, dict[int, Location | None]]:
    """The program with a number for each location, as a line of one made-up file: a line table has only the one."""
    numbers: dict[Location | None, int] = {None: 0}

    def copy(block: Block) -> Block:
        nodes = [
            replace(
                node,
                location=Location(_NUMBERED, numbers.setdefault(node.location, len(numbers))),
                blocks=list(map(copy, node.blocks)),
            )
            for node in block.nodes
        ]
        return replace(block, nodes=nodes)

    copied = replace(program, graph=replace(program.graph, body=copy(program.graph.body)))
    return copied, {number: location for location, number in numbers.items()}


def _mlir(variant: Variant, lines: list[str]) -> Listing:
    program, numbers = _numbered(variant.stages().program)
    origins: list[Location | None] = []
    open_regions: list[int] = []
    for line in emit_mlir(program, variant.target, variant.launcher_name, locations=True).splitlines():
        found = re.search(rf'loc\("{_NUMBERED}":(\d+):0\)$', line)
        origins.append(numbers[int(found[1])] if found else None)
        closes, opens = line.lstrip().startswith("}"), line.endswith("{")
        if closes and not opens:  # an op with regions has its location at its end
            origins[open_regions.pop()] = origins[-1]
        elif opens and not closes:
            open_regions.append(len(origins) - 1)
    aliases = sum(line.startswith(("#", "!")) for line in lines)  # the located text has none
    return list(zip_longest(lines, [None] * aliases + origins))


def _assembly(variant: Variant, real_lines: list[str]) -> Listing:
    """The real assembly. Its origins come from a second build with a line table, wherever the two agree."""
    program, origins = _numbered(variant.stages().program)
    located: Listing = []
    origin = None
    for line in build(program, variant.target, variant.launcher_name, locations=True).asm.splitlines():
        if found := re.match(r"\s*\.loc\s+\d+ (\d+) (\d+)", line):
            origin = origins.get(int(found[1])) if found[2] == "0" else None  # a column is IREE's own
        elif _INSTRUCTION.match(line):
            located.append((line, origin))
    lines: Listing = [(line, None) for line in real_lines]
    places = [place for place, (line, _) in enumerate(lines) if _INSTRUCTION.match(line)]
    for real, other, count in _matches([lines[place][0] for place in places], [line for line, _ in located]):
        for step in range(count):
            lines[places[real + step]] = located[other + step]
    return lines


def _matches(a: list[str], b: list[str]) -> list[tuple[int, int, int]]:
    return [(0, 0, len(a))] if a == b else list(difflib.SequenceMatcher(None, a, b).get_matching_blocks())
