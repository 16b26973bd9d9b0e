"""A loop whose parts would give another result is refused, with its cause and its line."""

import pytest
from support import meta, refused

import wavegen as wg

M, N = wg.dims("M N")


def _looping(step):
    @wg.kernel(grid={M: 4}, loop={N: 32})
    def kernel(x: wg.Memory[M, N], y: wg.Memory[M, N], out: wg.Memory[M]):
        @wg.iterate(N, init=(0.0, 0.0))
        def state(a, b):
            return step(a, b, wg.read(x), y, out)

        wg.write(state[0] + state[1], out)

    return kernel


def _written(value, memory, at=None):
    wg.write(value, memory, at)
    return 0


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda a, b, x, *_: (wg.sum(x, a * 0.5, dim=N), b), "by a factor that no running maximum gives"),
        (lambda a, b, x, *_: (wg.sum(x, a, dim=N) * 0.5, b), "only sums, maxima, minima and MMAs merge"),
        (lambda a, b, x, *_: (wg.sum(x, dim=N) - a, b), "only sums, maxima, minima and MMAs merge"),
        (lambda a, b, x, *_: (wg.sum(x, a, dim=N).to(wg.i32), b), "only sums, maxima, minima and MMAs merge"),
        (lambda a, b, x, *_: (wg.sum(x, dim=N), b), "replaces a value that it carries"),
        (lambda a, b, x, *_: (b, a), "replaces a value that it carries"),
        (lambda a, b, x, *_: (wg.maximum(wg.sum(x, a, dim=N), 0), b), "both add and max"),
        (lambda a, b, x, *_: (wg.sum(x, a, dim=N), a + b), "depends on another"),
        (lambda a, b, x, y, _: (wg.sum(x, a, dim=N), b + _written(x + a, y)), "depends on what the loop carries"),
        (lambda a, b, x, y, _: (a + _written(x, y, {N: wg.index(N) % 5}), b), "two parts may write the same element"),
        (lambda a, b, x, y, _: (a + _written(wg.read(y, {N: wg.index(N) - 32}), y), b), "another part may access"),
    ],
)
def test_a_loop_that_cannot_be_split_is_refused_with_its_cause(step, cause):
    with refused(f"splits=2 cannot be met: .*{cause}"):
        _looping(step).configure(splits=2).compile(meta(8, 64), meta(8, 64), meta(8), target="sm_90a")
