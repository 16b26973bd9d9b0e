"""The benchmarks' checks and reports. Nothing here is timed."""

import json

import pytest
import torch
from accuracy import placed

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.case import Result, check
from benchmarks.groups import GROUPS
from benchmarks.spellings import SPELLINGS


def test_the_check_sees_one_wrong_element_and_a_small_error_in_all():
    x = torch.randn(16, 8192).bfloat16()
    right = x.softmax(-1)
    check(right, lambda x: x.softmax(-1), [x])
    one_nan = right.clone()
    one_nan[3, 5] = torch.nan
    for wrong in (one_nan, right + 5e-5, right[:1]):
        with pytest.raises(ValueError, match="wrong result"):
            check(wrong, lambda x: x.softmax(-1), [x])


def test_the_mean_is_geometric_and_missing_after_a_failure():
    results = [Result("slow", 2.0, 1.0), Result("fast", 1.0, 8.0)]
    assert report.group_record("", results)["geometric_mean"] == pytest.approx(2)
    assert report.group_record("", [*results, Result("broken", error="no")])["geometric_mean"] is None


@pytest.mark.sweep
def test_failures_and_skipped_groups_are_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WAVEGEN_LAUNCHER", "neither")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["gemm", "cpu", "--jobs", "1", "--json", str(tmp_path / "results.json")]) == 1
    printed, document = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())
    assert "gemm: skipped" in printed and printed.count("FAILED Error: WAVEGEN_LAUNCHER") == 2
    assert (document["format"], document["skipped"], len(document["groups"]["cpu"]["cases"])) == (1, ["gemm"], 2)


@pytest.mark.thinned
@pytest.mark.parametrize("name", list(SPELLINGS)[1:])
def test_each_spelling_is_attention(machine, name):
    q, k, v, out = placed(torch.randn(4, 1, 1, 140, 64).bfloat16(), machine.device)
    SPELLINGS[name](q, k, v, out, 64**-0.5, causal=True)
    check(out, GROUPS["spellings"].cases[-1].reference, [q, k, v])
