"""Gathers the parts of the page, and fills its template. The template escapes all that is not `Markup`."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files

import jinja2
from markupsafe import Markup

from wavegen.ir import Location

from ..call import Call
from ..installation import version
from ..lexer import StageLexer
from ..listings import PLAN, STAGES, Listing, formula_listing, listing, plan_listings, stage_text
from .boxes import condense
from .drawing import BOX_HEIGHT, Drawing
from .lanes import layouts_used, picture
from .registers import count_registers
from .text import coloured, excerpt


def render(call: Call) -> str:
    """In ASCII, so that it reads the same under any encoding."""
    # A function's plan shows each of its kernels, and the other views follow the longest.
    variant = max(call.variants, key=lambda each: len(list(each.traced.graph.walk())))
    stages, listings = variant.stages(), dict[str, Listing]()
    if call.planned:
        listings["formula"] = formula_listing(call.planned)
        listings[PLAN] = [line for lines in plan_listings(call.planned, call.variants) for line in (*lines, ("", None))]
    listings |= {stage: listing(variant, stage) for stage in STAGES}
    code = call.function.__code__
    met = [Location(code.co_filename, code.co_firstlineno), *(at for lines in listings.values() for _, at in lines)]
    origins = {origin: number for number, origin in enumerate(dict.fromkeys(filter(None, met)))}
    used: dict[str, dict[int, int]] = {}
    for origin, number in origins.items():
        used.setdefault(origin.file, {})[origin.line] = number
    layouts = layouts_used(stages.scheduled)
    script = _asset("page.js")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(_asset("page.html")).render(
        name=call.function.__name__,
        derived=call.planned and variant.traced.graph.name,
        version=version("wavegen"),
        target=variant.target,
        arguments=list(_arguments(call)),
        origins=origins,
        sources=[(os.path.basename(file), lines, excerpt(file, lines)) for file, lines in used.items()],
        listings={
            stage: list(zip(coloured((text for text, _ in lines), StageLexer()), (origin for _, origin in lines)))
            for stage, lines in listings.items()
        },
        drawings=[Drawing(condense(graph)) for graph in (variant.traced.graph, stages.expanded)],
        box_height=BOX_HEIGHT,
        remarks=stages.remarks,
        layouts=layouts,
        pictures=list(map(picture, layouts)),
        interface=stages.program.interface,
        schedule={option: value for option, value in asdict(stages.schedule).items() if option != "bound"},
        places=stages.scheduled.decisions.shared,
        registers=count_registers(stage_text(variant, "asm"), variant.target),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _arguments(call: Call) -> Iterator[tuple[str, str]]:
    arguments = call.arguments
    for each in arguments.parameters:
        if each.kind == "memory":
            shape = ", ".join(f"{dim}={arguments.sizes.get(dim)}" for dim in each.dims)
            yield each.name, f"{each.dtype}[{shape}]" if each.dtype else "None"
    for name, value in call.constants.items():
        yield name, f"{getattr(value, '__name__', None) or repr(value):.200}"
