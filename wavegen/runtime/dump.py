"""`WAVEGEN_DUMP=folder`: each stage of each kernel, as files."""

from __future__ import annotations

import hashlib
import os
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from wavegen.codegen import emit_mlir
from wavegen.ir import Graph, print_graph
from wavegen.ir.source import Signature

if TYPE_CHECKING:
    from .compiled import Variant

_FILES = {
    "graph": "1-graph.txt",
    "scheduled": "2-scheduled.txt",
    "expanded": "3-expanded.txt",
    "machine": "4-machine.txt",
    "mlir": "5-module.mlir",
    "asm": "6-asm.txt",
    "error": "error.txt",
}


def dump(variant: Variant, signature: Signature, root: str) -> None:
    """It raises nothing, so a program does the same with and without it."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", variant.traced.graph.name)[:64]
    # Unlike the cache's key, this leaves out the compiler, so that dumps from before and after a change line up.
    digest = hashlib.sha256(ascii(variant.disk_key()).encode()).hexdigest()[:12]
    folder = Path(os.path.expanduser(root), f"{name}.{variant.target.name}.{digest}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in _FILES.values():
            (folder / file).unlink(missing_ok=True)
        for stage, text in _texts(variant, signature):
            (folder / _FILES[stage]).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        warnings.warn(f"wavegen cannot write to {root}, which WAVEGEN_DUMP names ({error.strerror})", stacklevel=1)


def _texts(variant: Variant, signature: Signature) -> Iterator[tuple[str, str]]:
    """Each as soon as it exists, in case a later stage hangs or brings the process down."""
    from wavegen.pipeline import lower

    yield "graph", print_graph(variant.traced.graph)
    graphs: dict[str, Graph] = {}
    try:
        with suppress(Exception):  # `stages` raises it again
            lower(variant.traced, signature, variant.schedule, variant.target, graphs)
        yield from ((stage, print_graph(graph)) for stage, graph in graphs.items())
        yield "mlir", emit_mlir(variant.stages().program, variant.target, variant.launcher_name)
        yield "asm", variant.asm()
    except Exception:  # whoever needs that stage meets the error again
        yield "error", traceback.format_exc()
