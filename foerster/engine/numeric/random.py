"""Counter-based random numbers: Philox4x64-10 (Salmon, Moraes, Dror and Shaw, 2011).

A draw is a pure function of a key and a counter, so it depends on neither threads nor the order of
the work. The counter's four words are the block's position, the kind of draw, and two coordinates
(a, b) of the caller's, such as chain and iteration.
"""

import operator
import struct
from functools import partial
from hashlib import blake2b

import numpy as np

from foerster.engine.native import lanes
from foerster.engine.native.jit import inner, kernel
from foerster.engine.native.lanes import WIDTH, Cursor, Lanes, scalar, shuffle, sqrt, sweep
from foerster.engine.native.memory import Pointer, at, pointer
from foerster.engine.numeric import coefficients
from foerster.engine.numeric.elementary import ONE_BITS, polynomial, unchecked_log

_MULTIPLIERS = (0xD2E7470EE14C6C93, 0xCA5A826395121157)
_KEY_STEPS = (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)
_UNIFORM, _NORMAL, _REJECTION = range(3)


def stream_key(seed: int, *names: int | str) -> tuple[int, int]:
    """The key of the stream that `names` pick out under `seed`, the same in every process."""
    parts = [str(name) if isinstance(name, str) else operator.index(name) for name in names]
    text = ascii([operator.index(seed), *parts])
    return struct.unpack("<qq", blake2b(text.encode(), digest_size=16).digest())


@partial(scalar, takes=int)
def _philox(
    key0: Lanes, key1: Lanes, block: Lanes, kind: Lanes, a: Lanes, b: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Four random words, each held in the bits of a double."""
    for _ in range(10):
        high0, low0 = lanes.multiply_wide(block, _MULTIPLIERS[0])
        high1, low1 = lanes.multiply_wide(a, _MULTIPLIERS[1])
        block, kind, a, b = high1 ^ (kind ^ key0), low1, high0 ^ (b ^ key1), low0
        key0, key1 = key0 + _KEY_STEPS[0], key1 + _KEY_STEPS[1]
    return block.reinterpret(), kind.reinterpret(), a.reinterpret(), b.reinterpret()


def _fraction(bits: Lanes, count: int) -> Lanes:
    """1 + i/2ᶜᵒᵘⁿᵗ, where i is the number in the top `count` bits."""
    return ((bits >> (64 - count) << (52 - count)) | ONE_BITS).reinterpret()


@scalar
def _unit(word: Lanes) -> Lanes:
    """The midpoint of one of 2⁵² equal parts of (0, 1)."""
    return _fraction(word.reinterpret(), 52) - (1 - 2.0**-53)


@sweep
def _box_muller(out: Cursor) -> None:
    """Replace the eight words at `out` by sixteen normals, a neighbouring pair from each.

    The top 40 bits give the radius, which reaches 7.5. The next 23 give an angle in (-π/2, π/2),
    where sine and cosine need no reduction, and the last bit turns the point half a circle.
    """
    bits = out.get().reinterpret()
    radius = sqrt(-2 * unchecked_log(_fraction(bits, 40) - (1 - 2.0**-41)))
    t = _fraction(bits << 40, 23) - (1.5 - 2.0**-24)
    square = t * t
    radius = (radius.reinterpret() ^ (bits << 63)).reinterpret()
    x = radius * polynomial(square, coefficients.QUICK_COS)
    y = radius * (t * polynomial(square, coefficients.QUICK_SIN))
    out.set(shuffle(x, y, [0, 8, 1, 9, 2, 10, 3, 11]))
    (out + WIDTH).set(shuffle(x, y, [4, 12, 5, 13, 6, 14, 7, 15]))


_bits = scalar(Lanes.reinterpret, gives=int)


@inner
def uniform(key0: int, key1: int, a: int, b: int, position: int) -> float:
    """The element of `fill_uniform`'s stream at `position`."""
    return _unit(_philox(key0, key1, position >> 2, _UNIFORM, a, b)[position & 3])


@inner
def fill_uniform(out: Pointer, n: int, key0: int, key1: int, a: int, b: int, start: int) -> None:
    """n uniforms from position `start`, a multiple of 16. It may write 15 elements past n."""
    for i in range(0, n, 4):
        words = _philox(key0, key1, (start + i) >> 2, _UNIFORM, a, b)
        out[i], out[i + 1] = _unit(words[0]), _unit(words[1])
        out[i + 2], out[i + 3] = _unit(words[2]), _unit(words[3])


@inner
def fill_normal(out: Pointer, n: int, key0: int, key1: int, a: int, b: int, start: int) -> None:
    """n normals from position `start`, a multiple of 16. It may write 15 elements past n."""
    for block in range((n + 7) >> 3):
        i = 16 * (block >> 1) + 4 * (block & 1)
        words = _philox(key0, key1, (start >> 3) + block, _NORMAL, a, b)
        out[i], out[i + 1], out[i + 2], out[i + 3] = words
    for i in range(0, n, 16):
        _box_muller(WIDTH, at(out, i))


@inner
def more_uniforms(u: float, attempt: int) -> tuple[float, float, float]:
    """Three uniforms for each attempt of a rejection sampler, keyed by the bits of the one `u`."""
    words = _philox(_bits(u), 0, attempt, _REJECTION, 0, 0)
    return _unit(words[0]), _unit(words[1]), _unit(words[2])


@kernel
def _fill(out: np.ndarray, n: int, key0: int, key1: int, a: int, b: int, kind: int) -> None:
    if kind == _NORMAL:
        fill_normal(pointer(out), n, key0, key1, a, b, 0)
    else:
        fill_uniform(pointer(out), n, key0, key1, a, b, 0)


def _draw(key: tuple[int, int], n: int, a: int, b: int, kind: int) -> np.ndarray:
    if n < 0:
        raise ValueError(f"cannot draw {n} numbers")
    out = np.empty(int(n) + 15)
    _fill(out, int(n), int(key[0]), int(key[1]), int(a), int(b), kind)
    return out[:n]


def uniforms(key: tuple[int, int], n: int, a: int = 0, b: int = 0) -> np.ndarray:
    """The first n uniforms of a stream, strictly inside (0, 1)."""
    return _draw(key, n, a, b, _UNIFORM)


def normals(key: tuple[int, int], n: int, a: int = 0, b: int = 0) -> np.ndarray:
    """The first n standard normals of a stream, independent of its uniforms."""
    return _draw(key, n, a, b, _NORMAL)
