"""Results as a table and as JSON."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

import torch

from wavegen.runtime.launching.devices import multiprocessors

from .case import Result

Document = dict[str, Any]

_FORMAT = 1
_PACKAGES = ("wavegen", "iree-base-compiler", "iree-base-runtime", "cuda-bindings", "triton")


def new_document() -> Document:
    gpu = torch.cuda.is_available()
    cores = multiprocessors(torch.device("cpu"))
    return {
        "format": _FORMAT,
        "card": torch.cuda.get_device_name() if gpu else None,
        "cpu": f"{cores} {platform.machine()} cores, {torch.backends.cpu.get_cpu_capability()}",
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version() if gpu else None,
            **{package: _version(package) for package in _PACKAGES},
        },
        "skipped": [],
        "groups": {},
    }


def heading(document: Document) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version)
    return f"{document['card'] or 'No GPU'}; {document['cpu']}\n{versions}"


def group_record(summary: str, results: Sequence[Result]) -> Document:
    cases = [asdict(result) | {"ratio": result.ratio} for result in results]
    return {"summary": summary, "geometric_mean": _geometric_mean(results), "cases": cases}


def table(name: str, summary: str, results: Sequence[Result]) -> str:
    width = max(len("geometric mean"), *(len(result.case) for result in results))
    lines = [f"\n{name}: {summary}", f"  {'case':{width}} {'ours':>10} {'peer':>10} {'ratio':>6}"]
    lines += [f"  {result.case:{width}} {_figures(result)}".rstrip() for result in results]
    if mean := _geometric_mean(results):
        lines.append(f"  {'geometric mean':{width}} {mean:28.3f}")
    return "\n".join(lines)


def _geometric_mean(results: Sequence[Result]) -> float | None:
    """None if a case failed, since a mean of the others would flatter."""
    ratios = [result.ratio for result in results if result.ratio]
    return statistics.geometric_mean(ratios) if len(ratios) == len(results) else None


def _figures(result: Result) -> str:
    ours, peer = result.seconds, result.peer_seconds
    if result.error:
        return f"FAILED {result.error.splitlines()[0]}"
    if ours is None:
        return f"{result.extra_bytes} extra bytes"
    text = f"{_duration(ours)} {_duration(peer)} {result.ratio:6.3f}" if peer else f"{_duration(ours):28}"
    for amount, unit in ((result.flops, "TFLOP/s"), (result.bytes_moved, "TB/s")):
        if amount:
            rates = (f"{amount / seconds / 1e12:.3g}" for seconds in (ours, peer) if seconds)
            text += f"  {' / '.join(rates)} {unit}"
    for name, seconds in result.others.items():
        text += f"; {name} {_duration(seconds).strip()} ({seconds / ours:.2f})"
    return text if result.extra_bytes is None else f"{text}, {result.extra_bytes} extra bytes"


def _duration(seconds: float) -> str:
    factor, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * factor:.4g} {unit}".rjust(10)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
