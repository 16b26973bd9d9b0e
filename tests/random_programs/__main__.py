"""The long mode: `python -m tests.random_programs --count 2000 --jobs 4`."""

import argparse
import math
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter, deque

from .check import MACHINES
from .generator import generate
from .worker import Worker

_OUTCOMES = ("passed", "failed", "refused", "ill-conditioned")


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.random_programs", description="Check random kernels.")
    parser.add_argument("--count", type=int, default=100, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the others follow")
    parser.add_argument("--machines", nargs="+", choices=[*MACHINES, "gpu"], default=MACHINES)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one program on one machine")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
    return parser.parse_args()


def main():
    options = _options()
    seeds, outcomes = deque(range(options.seed, options.seed + options.count)), {}
    lock, deadline = threading.Lock(), time.monotonic() + options.seconds

    def work():
        worker = Worker(options.timeout)
        while True:
            with lock:
                if not seeds or time.monotonic() > deadline:
                    return worker.stop()
                seed = seeds.popleft()
            for machine in options.machines:
                outcomes[seed, machine], fault = worker.run(seed, machine)
                if fault:
                    command = f"python -m tests.random_programs --seed {seed} --count 1 --machines {machine}"
                    with lock:
                        print(f"FAILED: {command}\n{generate(random.Random(seed))}\n{fault}\n", flush=True)
            if (seed - options.seed + 1) % 100 == 0:
                print(f"at program {seed - options.seed + 1} of {options.count}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory() as cache:
        os.environ["WAVEGEN_CACHE_DIR"] = cache
        threads = [threading.Thread(target=work, daemon=True) for _ in range(options.jobs)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    counts = Counter((machine, outcome) for (_, machine), outcome in outcomes.items())
    for machine in options.machines:
        print(f"{machine}: " + ", ".join(f"{counts[machine, outcome]} {outcome}" for outcome in _OUTCOMES))
    passes = Counter(seed for (seed, _), outcome in outcomes.items() if outcome == "passed")
    print(f"{sum(count == len(options.machines) for count in passes.values())} programs passed on every machine")
    return "failed" in outcomes.values() or len(outcomes) < (options.count - len(seeds)) * len(options.machines)


if __name__ == "__main__":
    sys.exit(main())
