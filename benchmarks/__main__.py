"""Times wavegen beside its peers. A ratio is the peer's time over ours, so above 1 is faster."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
from operator import itemgetter
from pathlib import Path

import torch

from . import report
from .groups import GROUPS
from .workers import measure_groups

_MOST_JOBS = 12


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"{', '.join(GROUPS)}; all by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there as well")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases with this text in their names")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes that compile side by side")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}; the groups are {', '.join(GROUPS)}")

    document = report.new_document()
    print(report.heading(document), flush=True)
    chosen = []
    for name in dict.fromkeys(options.groups or GROUPS):
        if GROUPS[name].needs_gpu and not torch.cuda.is_available():
            document["skipped"].append(name)
            print(f"{name}: skipped, since it needs a CUDA device")
        else:
            chosen.append(name)

    failed = False
    jobs = max(1, options.jobs or min((os.cpu_count() or 1) - 1, _MOST_JOBS))
    _save(document, options.json)
    for name, cases in itertools.groupby(measure_groups(chosen, options.match, jobs), key=itemgetter(0)):
        results = []
        for _, own in cases:
            results += own
            document["groups"][name] = report.group_record(GROUPS[name].summary, results)
            _save(document, options.json)  # after each case, so that an interrupted run keeps what it has
        print(report.table(name, GROUPS[name].summary, results), flush=True)
        failed |= any(result.error for result in results)
    return int(failed)


def _save(document: report.Document, path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
