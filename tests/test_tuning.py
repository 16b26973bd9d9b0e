"""wg.autotune. Where a test needs a certain winner, a fake clock picks it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_equal, meta, needs_driver, refused
from tiled_examples import K, M, N, gemm

import wavegen as wg
from wavegen.language.kernel import Kernel
from wavegen.runtime.calling.arguments import check_arguments
from wavegen.targets import TARGETS
from wavegen.tuning import candidates, trial, tuned

TILES = [{"grid": {M: 64}}, {"grid": {M: 512}}]


@wg.kernel(grid={M: 128})
def add(x: wg.Memory[M], total: wg.Memory[M], factor: float):
    wg.write(wg.read(total) + factor * wg.read(x), total)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def clock(monkeypatch):
    """Seconds by the tile of M. Each candidate still runs."""
    seconds = {64: 3.0, 128: 2.0, 512: 1.0}

    def fake(self, launch, count):
        launch()
        return seconds[dict(launch.func.__self__._variant.schedule.grid)["M"]]

    monkeypatch.setattr(trial.Trial, "seconds", fake)
    return seconds


def call(kernel, length=1000, device="cpu"):
    """The tile that the call ran under, after a check that it added exactly once."""
    x, total = torch.arange(float(length), device=device), torch.ones(length, device=device)
    kernel(x, total, 2.0)
    assert_equal(total, 1 + 2 * x)
    return dict(kernel.compile(x, total, 2.0).schedule.grid)["M"]


def searches(capsys):
    return capsys.readouterr().err.count("wavegen: tuning")


@pytest.mark.sweep
def test_the_default_candidates_on_a_real_clock(hardware, capsys):
    dtype = torch.bfloat16 if hardware.name == "gpu" else torch.float32
    a, b = (torch.randint(-4, 5, (rows, 40), device=hardware.device).to(dtype) for rows in (300, 200))
    c = torch.empty(300, 200, device=hardware.device)
    wg.autotune(gemm)(a, b, c)
    assert_equal(c, a.double() @ b.double().T)
    output = capsys.readouterr()
    assert not output.out and "tuning gemm for M=300, K=40, N=200" in output.err
    assert output.err.count(": ready") > 3 and output.err.count("<- kept") == 1 and "differs" not in output.err


def test_the_fastest_is_kept_and_a_tensor_is_updated_once(hardware, clock, capsys):
    kernel = wg.autotune(add, TILES)
    assert call(kernel, device=hardware.device) == call(kernel, device=hardware.device) == 512
    assert searches(capsys) == 1


def test_calls_launch_the_winner(clock, monkeypatch):
    kernel, launched = wg.autotune(add, TILES), []
    call(kernel)
    monkeypatch.setattr(trial.Plan, "launch", lambda plan, *_: launched.append(plan._variant.schedule.grid))
    monkeypatch.setattr(Kernel, "_check_and_plan", None)  # a warm call plans nothing
    kernel(torch.ones(1000), torch.ones(1000), 3.0)
    assert launched == [(("M", 512),)]


def test_the_default_wins_a_near_tie(clock):
    clock[512] = 0.99 * clock[128]
    assert call(wg.autotune(add, TILES)) == 128


def test_it_is_a_decorator_too(clock):
    @wg.autotune(candidates=iter(TILES))
    @wg.kernel(grid={M: 128})
    def double(x: wg.Memory[M], out: wg.Memory[M], *, factor: int = 2):
        wg.write(wg.read(x) * factor, out)

    x = torch.arange(700.0)
    double(x, out=x)
    assert_equal(x, torch.arange(700) * 2)
    assert double.__name__ == "double"


def test_shapes_strides_kernels_and_candidates_each_have_their_winner(clock, capsys):
    @wg.kernel(grid={M: 128})
    def respelled(x: wg.Memory[M], total: wg.Memory[M], factor: float):
        wg.write(factor * wg.read(x) + wg.read(total), total)

    kernel = wg.autotune(add, TILES[1:])
    assert call(kernel) == 512
    clock[512] = 9.0
    assert call(kernel, 2000) == call(wg.autotune(add, TILES)) == call(wg.autotune(respelled, TILES[1:])) == 128
    assert call(kernel) == 512
    kernel(torch.ones(2000)[::2], torch.ones(1000), 1.0)
    assert searches(capsys) == 5


@pytest.mark.sweep
def test_another_process_finds_the_winner(clock):
    call(wg.autotune(add, TILES))
    script = "import test_tuning as t; print(t.call(t.wg.autotune(t.add, t.TILES)))"
    tests = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent), *sys.path])}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "512\n" and "tuning" not in done.stderr, done.stderr


def test_a_damaged_entry_is_rebuilt(clock, folder, capsys):
    call(wg.autotune(add, TILES))
    (path,) = folder.glob("*.json")
    whole, entry = path.read_bytes(), json.loads(path.read_text())
    altered = [entry | {"format": 0}, entry | {"winner": entry["winner"] | {"grid": [["M", 64]]}}, {}, [], None]
    for damaged in (b"", b"\xff\xfe\xfd", whole[:-9], *(json.dumps(each).encode() for each in altered)):
        capsys.readouterr()
        path.write_bytes(damaged)
        assert call(wg.autotune(add, TILES)) == 512
        assert searches(capsys) == 1 and path.read_bytes() == whole


def test_a_folder_that_cannot_be_written_only_warns(clock, folder, capsys):
    folder.write_text("a file is in the way")
    kernel = wg.autotune(add, TILES)
    with pytest.warns(UserWarning, match="WAVEGEN_CACHE_DIR"):
        assert call(kernel) == 512
    with torch.no_grad():
        assert call(kernel) == 512
    assert searches(capsys) == 1


def test_refused_and_repeated_candidates_are_skipped(clock, capsys):
    assert call(wg.autotune(add, [{"loop": {N: 16}}, {}, {"grid": {M: 128}}, *TILES])) == 512
    progress = capsys.readouterr().err
    assert "N=16: skipped" in progress and "M=128: skipped: it comes to the same schedule" in progress


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_a_candidate_with_another_result_is_skipped(hardware, dtype, capsys):
    @wg.kernel(loop={M: 128})
    def count_steps(x: wg.Memory[M], out: wg.Memory[N]):
        @wg.iterate(M, init=0)
        def steps(count):
            return count + 1

        wg.write(steps, out)

    out = torch.zeros(4, dtype=dtype, device=hardware.device)
    wg.autotune(count_steps, [{"loop": {M: 512}}])(torch.ones(1024, device=hardware.device), out)
    assert out.tolist() == [8] * 4
    assert "M=512: skipped: its out differs" in capsys.readouterr().err


def test_slots_may_be_handed_out_in_any_order(clock):
    @wg.kernel(grid={M: 128}, loop={N: 1})
    def number(slots: wg.Memory[N, M], cells: wg.Memory[K]):
        wg.iterate(N)(lambda: wg.write(wg.atomic_add(1, cells, at={K: wg.index(M) * 0}), slots))

    slots = torch.zeros(2, 600, dtype=torch.int32)
    arguments = slots, torch.zeros(1, dtype=torch.int32)
    (kernel := wg.autotune(number, TILES))(*arguments)
    assert dict(kernel.compile(*arguments).schedule.grid)["M"] == 512
    assert_equal(slots.flatten().sort().values, torch.arange(1200))


def test_results_may_differ_by_rounding_alone():
    expected = torch.tensor([100.0, 1e-3, torch.nan, torch.inf])
    assert trial._agree(expected + 1e-3, expected, 1e-4)
    for place, value in [(1, 0.1), (1, torch.nan), (2, 0.0), (3, -torch.inf)]:
        assert not trial._agree(expected.index_fill(0, torch.tensor(place), value), expected, 1e-4)


def test_elements_that_the_kernel_leaves_alone_are_restored(clock):
    @wg.kernel(grid={M: 128})
    def spread(x: wg.Memory[M], out: wg.Memory[N]):
        wg.write(wg.read(x), out, at={N: 2 * wg.index(M)})

    with torch.inference_mode():
        out = torch.full((600,), 7.0)
    wg.autotune(spread, TILES[1:])(torch.ones(300), out)
    assert out.tolist() == [1, 7] * 300


def test_an_interrupted_search_restores_and_keeps_nothing(folder, monkeypatch):
    def interrupt(self, launch, count):
        launch()
        raise KeyboardInterrupt

    monkeypatch.setattr(trial.Trial, "seconds", interrupt)
    total = torch.ones(1000)
    with pytest.raises(KeyboardInterrupt):
        wg.autotune(add, TILES)(torch.ones(1000), total, 1.0)
    assert (total == 1).all() and not list(folder.glob("*.json"))


def test_threads_share_one_search(clock, capsys):
    kernel = wg.autotune(add, TILES)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, [kernel] * 3)) == [512] * 3
    assert searches(capsys) == 1


def test_what_cannot_be_timed_runs_the_default(capsys):
    kernel = wg.autotune(add, TILES)
    with wg.simulate("sm_80"):
        assert call(kernel) == 128
    assert call(kernel, 0) == 128
    assert kernel.compile(meta(9), meta(9), 1.0, target="sm_90a").schedule.grid == (("M", 128),)
    assert not searches(capsys)


def test_a_capture_refuses_a_search_but_takes_a_winner(clock, monkeypatch):
    call(wg.autotune(add, TILES))
    monkeypatch.setattr(tuned, "is_capturing", lambda device: True)
    assert call(wg.autotune(add, TILES)) == 512
    with refused("CUDA graph is being captured; call it once before"):
        call(wg.autotune(add, TILES), 999)


@pytest.mark.gpu
def test_a_real_capture():
    needs_driver()
    kernel, x, total = wg.autotune(add, TILES), torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refused("CUDA graph is being captured"):
        kernel(x, total.zero_(), 1.0)
    kernel(x, total, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(x, total, 1.0)
    graph.replay()
    assert (total == 2).all()


def nearby(kernel, target, *args):
    arguments = check_arguments(kernel._parameters.positional, args)
    default = kernel._specialised(arguments, {}, TARGETS[target])
    return {candidates.describe(each, default.schedule) for each in candidates.nearby_schedules(default, arguments)}


def test_the_default_candidates_follow_the_target_and_keep_what_is_configured(monkeypatch):
    monkeypatch.setattr(candidates, "multiprocessors", lambda device: 132)
    a, b, c = (meta(*shape, dtype=torch.bfloat16) for shape in ((128, 8192), (1024, 8192), (128, 1024)))
    hopper = nearby(gemm, "sm_90a", a, b, c)
    assert {"M=64", "N=192", "K=128", "M=64, N=128", "stages=3", "splits=8"} <= hopper and "M=256" not in hopper
    assert not any(name.startswith(("splits", "cluster")) for name in nearby(gemm, "sm_80", a, b, c))
    assert all(name[0] in "MNK" for name in nearby(gemm, "cpu", a, b, c))
    configured = nearby(gemm.configure(loop={K: 32}, stages=3), "sm_90a", a, b, c)
    assert configured and not any(name.startswith(("K", "stages")) for name in configured)


def test_no_default_candidate_changes_a_tile_of_one():
    assert nearby(wg.kernel(add.__wrapped__, grid={M: 1}), "cpu", meta(9), meta(9), 1.0) == set()
    assert nearby(wg.kernel(add.__wrapped__, grid={M: 2}), "cpu", meta(9), meta(9), 1.0) == {"M=4"}


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ((add.__wrapped__,), "takes a kernel, not a function; put it above @wg.kernel"),
        ((TILES,), "name candidates="),
        ((add, {"stages": 2}), "must be a list of dicts"),
        ((add, [2]), "must be a list of dicts"),
        ((add, [{"stage": 2}]), "no option stage"),
        ((add, [{"grid": {M: 0}}]), "must be a positive int"),
    ],
)
def test_bad_input(arguments, complaint):
    with refused(complaint):
        wg.autotune(*arguments)
