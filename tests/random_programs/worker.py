"""Checks programs in a process apart from the one that counts them."""

import gc
import math
import multiprocessing
import random
import time
import traceback
from importlib import import_module

import torch

from .verifying import verify_every_pass


def _serve(connection, suite):
    """Answers each (seed, machine) with an outcome, and the fault if there is one."""
    generate, checks = import_module(f"{suite}.generator").generate, import_module(f"{suite}.check")
    torch.set_num_threads(1)
    verify_every_pass()
    gc.freeze()  # else each full collection walks all of torch
    gc.set_threshold(20_000, 20, 100)
    connection.send("ready")
    known = None
    while task := connection.recv():
        seed, machine = task
        try:
            if seed != known:
                program = generate(random.Random(seed))
                expected, known = checks.expectation(program), seed
            if expected is None:
                connection.send(("ill-conditioned", ""))
            else:
                connection.send(("passed" if checks.check(program, expected, machine) else "refused", ""))
        except Exception:
            connection.send(("failed", traceback.format_exc(limit=-4)))


class Worker:
    """A process of its own, which is replaced when it crashes, hangs, or may have poisoned its CUDA context."""

    def __init__(self, timeout, deadline=math.inf, suite=__package__):
        self.timeout, self.deadline, self.suite, self.process = timeout, deadline, suite, None

    def run(self, seed, machine):
        try:
            if self.process is None:
                self._start()
            self.connection.send((seed, machine))
            left = max(self.deadline - time.monotonic(), 0)
            if self.connection.poll(min(self.timeout, left)):
                outcome, fault = self.connection.recv()
                if not (fault and machine == "gpu"):
                    return outcome, fault
            elif left < self.timeout:
                self.stop()
                return "cut off", ""
            else:
                fault = f"no result after {self.timeout} s"
        except (EOFError, OSError):
            self.process.join(5)
            fault = f"the process ended with code {self.process.exitcode}"
        self.stop()
        return "failed", fault

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.suite), daemon=True)
        self.process.start()
        theirs.close()
        self.connection.recv()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join(5)
            self.process = None
