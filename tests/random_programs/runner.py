"""The long mode of a *suite*: a package with `generator.generate`, `check.expectation` and `check.check`."""

import argparse
import math
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from .check import MACHINES
from .worker import Worker

_OUTCOMES = ("passed", "failed", "refused", "ill-conditioned", "cut off")
# The workers fill the cores, so more threads would only spin. No program comes twice, so the driver need keep none.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_CACHE_DISABLE": "1"}


def _options(suite, subject, others):
    parser = argparse.ArgumentParser(prog=f"python -m {suite}", description=f"Check random {subject}.")
    parser.add_argument("--count", type=int, default=100, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the others follow")
    parser.add_argument("--machines", nargs="+", choices=[*MACHINES, "gpu", *others], default=MACHINES)
    parser.add_argument("--rotate", action="store_true", help="give each program one of the machines, in turn")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one program on one machine")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    return parser.parse_args()


def _command(suite, seed, machine):
    return f"python -m {suite} --seed {seed} --count 1 --machines {machine}"


def _report(suite, outcomes, machines):
    for (seed, machine), outcome in sorted(outcomes.items()):
        if outcome in ("failed", "cut off"):
            print(f"{outcome}: {_command(suite, seed, machine)}")
    counts = Counter((machine, outcome) for (_, machine), outcome in outcomes.items())
    for machine in dict.fromkeys(machines):
        print(f"{machine}: " + ", ".join(f"{counts[machine, outcome]} {outcome}" for outcome in _OUTCOMES))
    passed, failed = ({seed for (seed, _), each in outcomes.items() if each == outcome} for outcome in _OUTCOMES[:2])
    print(f"{len(passed | failed)} programs ran, and {len(failed)} of them failed")


def main(suite, subject, others=()):
    """`others` are the suite's own machines."""
    options, generate = _options(suite, subject, others), import_module(f"{suite}.generator").generate
    seeds, outcomes = deque(range(options.seed, options.seed + options.count)), {}
    lock, deadline = threading.Lock(), time.monotonic() + options.seconds

    def work():
        worker = Worker(options.timeout, deadline, suite)
        while True:
            with lock:
                if not seeds or time.monotonic() > deadline:
                    return worker.stop()
                seed = seeds.popleft()
            for machine in [options.machines[seed % len(options.machines)]] if options.rotate else options.machines:
                outcomes[seed, machine], fault = worker.run(seed, machine)
                if fault:
                    with lock:
                        print(
                            f"FAILED: {_command(suite, seed, machine)}\n{generate(random.Random(seed))}\n{fault}",
                            flush=True,
                        )
                if time.monotonic() > deadline:
                    break
            if (seed - options.seed + 1) % 100 == 0:
                print(f"at program {seed - options.seed + 1} of {options.count}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as threads:
        os.environ.update(_ENVIRONMENT, WAVEGEN_CACHE_DIR=cache)
        try:
            for job in [threads.submit(work) for _ in range(options.jobs)]:
                job.result()
        finally:
            seeds.clear()  # after an interrupt, so that the threads end

    _report(suite, outcomes, options.machines)
    return "failed" in outcomes.values()
