"""DTensors and context parallelism, on two gloo ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import two_ranks
from sweeps import sweeps


@pytest.mark.parametrize("checks", ["main", *sweeps("others")])
def test_two_ranks(checks, tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as errors:
                command = [sys.executable, two_ranks.__file__, tmp_path / "store", str(rank), checks]
                pipes = {"stdout": subprocess.PIPE, "stderr": errors}
                ranks.append(subprocess.Popen(command, env=environment, text=True, **pipes))
        passed = [rank.communicate(timeout=600)[0].split() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    names = [check.__name__ for check in two_ranks.CHECKS[checks]]
    assert [[word for word in words if word in names] for words in passed] == [names] * 2, [*map(Path.read_text, logs)]
