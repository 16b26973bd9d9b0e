"""A child of os.fork() runs kernels and exits, whatever its parent's threads were doing."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import wavegen

PACKAGE = Path(wavegen.__file__).parent

PROGRAM = """if True:
    import os, sys, threading, time
    import torch
    import wavegen as wg
    from wavegen import forking

    (N,) = wg.dims("N")

    @wg.kernel(grid={N: 8})
    def add(x: wg.Memory[N], out: wg.Memory[N], *, amount=1):
        wg.write(wg.read(x) + amount, out)

    def check(kernel, **constants):
        x, out = torch.arange(100.0), torch.zeros(100)
        kernel(x, out, **constants)
        assert torch.equal(out, x + constants.get("amount", 1))

    def fork(name, work):
        child = os.fork()
        if child == 0:
            work()
            sys.exit(0)  # through all of Python's finalisation
        return name, child

    def wait(name, child):
        print(name, os.waitpid(child, 0)[1], flush=True)

    # The first compilation imports the passes and IREE. This child outlives it, so must hold none of its pipes.
    compiling, (reader, writer) = threading.Thread(target=check, args=[add]), os.pipe()
    compiling.start()
    while "wavegen.pipeline" not in sys.modules:
        time.sleep(0.001)
    child = fork("compiling", lambda: (os.read(reader, 1), check(add), check(add, amount=2)))
    compiling.join()
    os.write(writer, b"!")
    wait(*child)

    add.compile(torch.zeros(100), torch.zeros(100)).save(sys.argv[1])
    saved = wg.load(sys.argv[1])
    check(saved)
    wait(*fork("idle", lambda: None))

    holding, done = threading.Event(), threading.Event()

    def hold_every_lock():
        locks = list(forking._locks)
        for lock in locks:
            lock.acquire()
        holding.set()
        done.wait()
        for lock in locks:
            lock.release()

    threading.Thread(target=hold_every_lock).start()
    holding.wait()
    child = fork("locked", lambda: (check(add), check(add, amount=2), check(saved)))
    done.set()
    wait(*child)
    check(add), check(saved)
"""


def test_children_run_kernels_and_exit(tmp_path):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, tmp_path / "add.vmfb"]
    environment = os.environ | {"WAVEGEN_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=PACKAGE.parent, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=240)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (output, process.returncode) == ("compiling 0\nidle 0\nlocked 0\n", 0)


def test_every_lock_is_one_that_a_fork_frees():
    locks = re.compile(r"\b(R?Lock|Condition|(Bounded)?Semaphore)\(\)")
    assert [path.name for path in PACKAGE.rglob("*.py") if locks.search(path.read_text())] == ["forking.py"]
