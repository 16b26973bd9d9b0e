"""Each public op compiles in each dtype for each target, or is refused as it is traced."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support import meta

import wavegen as wg
from wavegen.ir import DType
from wavegen.targets import TARGETS

M, N, K, P, S, L, T = wg.dims("M N K P S L T")

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64]
FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float16, torch.bfloat16, torch.float32]
ALL, NUMBERS, BITS = [torch.bool, *INTEGERS, *FLOATS], [*INTEGERS, *FLOATS], [torch.bool, *INTEGERS]
NIBBLES = [wg.i4, wg.u4, wg.f4e2m1]
COMPUTED = [dtype for dtype in NUMBERS if dtype != torch.float8_e8m0fnu]
SPARSE = [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16]


def unary(op, given):
    return [op(given.x), op(given.scalar)]


def function(op, given):
    """Every dtype is widened to f32 first, so only that one needs scalars as well."""
    return unary(op, given) if given.x.dtype == wg.f32 else [op(given.x)]


def bitcasts(op, given):
    alike = [dtype for dtype in NUMBERS if dtype.itemsize == given.x.dtype.bytes]
    return [op(value, dtype) for value in (given.x, given.scalar) for dtype in alike]


def nibbles(op, given):
    return [op(op(value, dtype), given.x.dtype) for value in (given.x, given.scalar) for dtype in NIBBLES]


def casts(op, given):
    return [op(value, dtype) for value in (given.x, given.scalar) for dtype in ALL] + nibbles(op, given)


def unpacking(op, given):
    words = wg.read(given.memory, at={P: wg.index(S / (2 * given.x.dtype.bytes))})
    return [wg.max(op(words, dtype).to(wg.bf16), dim=S) for dtype in NIBBLES]


def packing(op, given):
    elements = wg.read(given.memory, at={P: wg.index(S)})
    elements = elements.to(wg.f4e2m1) if given.x.dtype == wg.i64 else elements
    return [wg.max(op(elements, wg.i64, dim=S), dim=S / (64 // elements.dtype.bits))]


def on_tiles(op, given):
    return [op(given.x, given.y)]


def on_scalars(op, given):
    return [op(given.scalar, given.other_scalar)]


def binary(op, given):
    return on_tiles(op, given) + on_scalars(op, given)


def accesses(op, given):
    op(given.x, given.out)
    op(given.x, given.out, at={P: wg.index(P) * 3 + 1})
    op(given.scalar, given.out, at={P: 0})


def atomics(op, given):
    accesses(op, given)
    wg.write(op(given.scalar, given.c), given.c)


def branches(op, given):
    op(given.x > given.y)(lambda: wg.write(given.x, given.out))
    op(given.scalar > given.other_scalar)(lambda: wg.write(given.y, given.out))


def loop(op, given):
    def step(carried):
        return wg.max(wg.read(given.memory, at={P: wg.index(L)}), carried, dim=L)

    return [op(L, init=given.scalar)(step)]


def scan(op, given):
    x = wg.read(given.memory, at={P: wg.index(S)})
    wg.write(op(x, dim=S) + op(x, dim=S, reverse=True, decay=x), given.out, at={P: wg.index(S)})


def composed(op, given):
    return [wg.max(op(wg.read(given.memory, at={P: wg.index(S)}), dim=S), dim=S)]


def combining(op, given):
    x = wg.read(given.memory, at={P: wg.index(S)})
    wg.write(op(lambda a, b: wg.where(b > a, b, a).to(a.dtype), x, dim=S), given.out, at={P: wg.index(S)})


def top(op, given):
    return [wg.max(part, dim=S / 2) for part in op(wg.read(given.memory, at={P: wg.index(S)}), dim=S, into=S / 2)]


def takes(op, given):
    short = wg.read(given.memory, at={P: wg.index(S)})
    return [op(given.x, at={P: wg.index(P) ^ 77}), op(short, at={S: given.y.to(wg.i32)}), op(short, at={S: 1})]


def renaming(op, given):
    wg.write(op(wg.read(given.memory, at={P: wg.index(S)}), {S: T}), given.out, at={P: wg.index(T)})


def products(op, given):
    for precision in (None, "tf32")[: 1 + (given.x.dtype == wg.f32)]:
        wg.write(op(wg.read(given.a), wg.read(given.b), dim=K, precision=precision), given.c)


def sparse_product(op, given):
    wg.write(op(wg.read(given.kept), wg.read(given.metadata), wg.read(given.b)), given.sparse_c)


def operators(names, dtypes):
    """The reflected form of an operator is the same op, so it serves for scalars."""
    for name in names.split():
        yield f"__{name}__", dtypes, on_tiles
        yield f"__r{name}__", dtypes, on_scalars


# Ops, the dtypes that they take, and a use of one that gives or writes its results.
USES = [
    ("exp exp2 log log2 sqrt rsqrt tanh sigmoid erf sin cos log1p expm1", ALL, function),
    ("round floor ceil", NUMBERS, function),
    ("bitcast", NUMBERS, bitcasts),
    ("__pos__ detach", ALL, unary),
    ("abs __abs__ __neg__", NUMBERS, unary),
    ("__invert__", BITS, unary),
    ("maximum minimum __lt__ __le__ __gt__ __ge__ __eq__ __ne__", ALL, binary),
    *operators("add mul truediv", ALL),
    *operators("sub floordiv mod", NUMBERS),
    *operators("and or xor", BITS),
    *operators("lshift rshift", INTEGERS),
    ("__pow__", ALL, lambda op, given: [op(given.x, 3), op(given.x, 1.5)]),
    ("__rpow__", ALL, lambda op, given: [op(given.scalar, 1.5)]),
    ("where", ALL, lambda op, given: [op(given.x < given.y, given.x, given.scalar)]),
    ("to", ALL, casts),
    ("unpack", INTEGERS, unpacking),
    ("pack", ALL, packing),
    ("full", ALL, lambda op, given: [op([P], 1, given.x.dtype), op([P], given.scalar)]),
    ("index size", ALL, lambda op, given: [op(P).to(given.x.dtype)]),
    ("sum max min", ALL, lambda op, given: [op(given.x, given.scalar, dim=P)]),
    ("softmax logsumexp mean", ALL, composed),
    ("read", ALL, lambda op, given: [op(given.memory, at={P: given.x.to(wg.i32)})]),
    ("write", ALL, accesses),
    ("atomic_add atomic_max atomic_min", COMPUTED, atomics),
    ("when", ALL, branches),
    ("iterate", ALL, loop),
    ("cumsum", ALL, scan),
    ("scan", ALL, combining),
    ("argmax argmin", ALL, lambda op, given: op(given.x, (given.scalar, -1), dim=P)),
    ("topk", ALL, top),
    ("take", ALL, takes),
    ("random", COMPUTED, lambda op, given: [op(7, *at, dtype=given.x.dtype) for at in ([], [wg.index(P)])]),
    ("rename", ALL, renaming),
    ("mma", NUMBERS, products),
    ("sparse_mma", SPARSE, sparse_product),
]
OPS = {name: (dtypes, use) for names, dtypes, use in USES for name in names.split()}


@wg.kernel(grid={M: 64, N: 16}, loop={L: 32})
def use_ops(
    memory: wg.Memory[P],
    other: wg.Memory[P],
    out: wg.Memory[P],
    a: wg.Memory[M, K],
    kept: wg.Memory[M, K / 2],
    metadata: wg.Memory[M, K / 32],
    b: wg.Memory[N, K],
    c: wg.Memory[M, N],
    sparse_c: wg.Memory[M, N],
    steps: wg.Size[L],
    scanned: wg.Size[S],
    total: wg.Memory[P],
    *,
    names,
):
    given = SimpleNamespace(memory=memory, out=out, a=a, kept=kept, metadata=metadata, b=b, c=c, sparse_c=sparse_c)
    given.x, given.y = wg.read(memory), wg.read(other)
    given.scalar, given.other_scalar = wg.read(memory, at={P: 0}), wg.read(other, at={P: 0})
    results = []
    for name in names:
        results += OPS[name][1](getattr(wg if name in wg.__all__ else wg.Value, name), given) or []
    wg.write(sum(result.to(wg.f32) for result in results), total)  # so that none is dead code


def compiled(names, dtype, target):
    rows = [meta(256, dtype=dtype) for _ in range(3)]
    factors = meta(64, 64, dtype=dtype), meta(64, 32, dtype=dtype), meta(64, 2, dtype=torch.int32)
    matrices = *factors, meta(16, 64, dtype=dtype), meta(64, 16, dtype=dtype), meta(64, 16)
    return use_ops.compile(*rows, *matrices, 100, 8, meta(256), names=tuple(names), target=target)


_LIKE_OTHERS = torch.uint8, torch.int16, torch.uint32, torch.float8_e5m2, torch.float8_e8m0fnu  # once they are cast


@pytest.mark.parametrize(
    "dtype", [pytest.param(x, marks=[pytest.mark.sweep] * (x in _LIKE_OTHERS)) for x in ALL], ids=str
)
@pytest.mark.parametrize("target", TARGETS)
def test_all_ops_that_take_a_dtype_compile(target, dtype, tmp_path):
    names = [name for name, (dtypes, _) in OPS.items() if dtype in dtypes]
    if target == "gfx942" and dtype in SPARSE:
        names.remove("sparse_mma")
        with pytest.raises(wg.Error, match="wg.sparse_mma does not run on gfx942"):
            compiled(["sparse_mma"], dtype, target)
    asm = compiled(names, dtype, target).asm
    assert "wavegen_use_ops" in asm
    if TARGETS[target].backend == "cuda" and shutil.which("ptxas"):  # LLVM does not read inline PTX
        (tmp_path / "kernel.ptx").write_text(asm)
        done = subprocess.run(["ptxas", "-O0", f"-arch={target}", "kernel.ptx"], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr


def test_all_other_ops_are_refused_at_the_users_line():
    for name, (dtypes, _) in OPS.items():
        for dtype in (dtype for dtype in ALL if dtype not in dtypes):
            with pytest.raises(wg.Error) as caught:
                compiled([name], dtype, "cpu")
            assert caught.type is wg.Error and caught.value.location.file == __file__, (name, dtype)


def test_every_public_op_and_dtype_is_covered():
    not_ops = {"BlockMask", "Error", "Memory", "Size", "Value", "autotune", "dims", "kernel", "load", "simulate"}
    not_ops.add("function")
    only_simulated = {"print"}
    dtypes = {name for name in wg.__all__ if isinstance(getattr(wg, name), DType)}
    assert all(getattr(wg, name) in ALL + NIBBLES for name in dtypes)
    methods = {
        name
        for name, method in vars(wg.Value).items()
        if "Expression" in str(getattr(method, "__annotations__", {}).get("return"))
    }
    assert OPS.keys() == {*wg.__all__, *methods} - dtypes - not_ops - only_simulated
