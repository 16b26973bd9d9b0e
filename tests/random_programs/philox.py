"""`wg.random` as the manual defines it, in NumPy."""

import numpy as np

_FLOATS = {"f32": (4, 24), "f16": (2, 11), "bf16": (2, 8), "f8e4m3": (1, 4), "f8e5m2": (1, 3)}  # bytes and digits
_INTEGERS = {"i8": "<i1", "u8": "<u1", "i16": "<i2", "i32": "<i4", "u32": "<u4", "i64": "<i8"}
DRAWN = (*_FLOATS, *_INTEGERS)


def philox(key, counter):
    """Two words of key and four of counter, as arrays that broadcast, give the four words of each block."""
    k0, k1, c0, c1, c2, c3 = (np.asarray(word, np.uint64) for word in np.broadcast_arrays(*key, *counter))
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = p1 >> 32 ^ c1 ^ k0, p1 % 2**32, p0 >> 32 ^ c3 ^ k1, p0 % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.stack([c0, c1, c2, c3], -1).astype("<u4")


def random(seed, *counters, dtype="f32"):
    size, digits = _FLOATS.get(dtype) or (np.dtype(_INTEGERS[dtype]).itemsize, None)
    seed = np.asarray(seed).astype(np.int64)
    last, *earlier = (np.asarray(counter).astype(np.int64) % 2**32 for counter in counters[::-1] or [0])
    block, piece = np.divmod(last, 16 // size)
    blocks = philox([seed % 2**32, (seed >> 32) % 2**32], [block, *earlier, 0, 0, 0][:4])
    pieces = blocks.view(_INTEGERS.get(dtype, f"<u{size}"))
    drawn = np.take_along_axis(pieces, np.broadcast_to(piece, pieces.shape[:-1])[..., None], -1)[..., 0]
    return drawn if digits is None else np.asarray((drawn >> 8 * size - digits) / 2**digits)
