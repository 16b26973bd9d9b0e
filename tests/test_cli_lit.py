"""The example of lit tests works where a user would copy it."""

import os
import shutil
import subprocess
import sys

import pytest
from command import ROOT


@pytest.mark.sweep
def test_the_example_passes_and_a_wrong_pattern_fails(tmp_path):
    pytest.importorskip("lit")
    pytest.importorskip("filecheck")
    suite = shutil.copytree(ROOT / "examples" / "lit_suite", tmp_path / "my tests", ignore=lambda *_: ["Output"])
    (suite / "wrong.py").write_text('# RUN: %python -c "print(1)" | %filecheck "%s"\n# CHECK: 2\n')
    command = [sys.executable, "-c", "from lit.main import main; main()", "-v", "-j1", suite]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert "PASS: my tests :: scaled_gemm.py" in done.stdout, done.stdout + done.stderr
    assert "FAIL: my tests :: wrong.py" in done.stdout and "Discovered Tests: 2" in done.stdout
    assert len(list((suite / "Output" / "kernels").iterdir())) == 1
