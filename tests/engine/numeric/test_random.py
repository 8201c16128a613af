import numba
import numpy as np
import pytest
from scipy import stats

from foerster.engine.native.memory import pointer
from foerster.engine.numeric.random import (
    fill_normal,
    fill_uniform,
    normals,
    stream_key,
    uniform,
    uniforms,
)

KEY = stream_key(1, "test")


def numpy_words(n, kind, a, b):
    """NumPy steps its counter before it draws, so it starts one behind."""
    counter = (kind << 64) + (a % 2**64 << 128) + (b % 2**64 << 192) - 1
    key = np.array(KEY).view(np.uint64)
    return np.random.Philox(counter=counter % 2**256, key=key).random_raw(n)


@pytest.mark.parametrize(("a", "b"), [(0, 0), (3, 2**40), (-1, -7)])
def test_uniforms_are_numpys_philox(a, b):
    expected = ((numpy_words(101, 0, a, b) >> 12) + 0.5) / 2**52
    np.testing.assert_array_equal(uniforms(KEY, 101, a, b), expected)


def test_normals_are_box_muller_of_numpys_philox():
    words = numpy_words(5000, 1, 2, 3)
    radius = np.sqrt(-2 * np.log(((words >> 24) + 0.5) / 2**40))
    angle = np.pi * ((((words >> 1) % 2**23) + 0.5) / 2**23 - 0.5 + words % 2)
    expected = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]).ravel()
    np.testing.assert_allclose(normals(KEY, 10000, 2, 3), expected, rtol=0, atol=1e-9)


def test_normals_are_normal_and_independent():
    n = 400_000
    z = normals(KEY, n)
    assert stats.kstest(z, "norm").pvalue > 1e-5
    for other in (np.roll(z, 1), normals(KEY, n, 1), stats.norm.ppf(uniforms(KEY, n))):
        assert abs(np.mean(z * other)) * np.sqrt(n) < 5
        assert abs(np.mean((z**2 - 1) * (other**2 - 1))) / 2 * np.sqrt(n) < 5


def test_pieces_equal_the_whole_and_stay_in_their_padding():
    @numba.njit
    def piece(flat, bell, n, key0, key1, start):
        fill_uniform(pointer(flat), n, key0, key1, 4, 5, start)
        fill_normal(pointer(bell), n, key0, key1, 4, 5, start)
        return uniform(key0, key1, 4, 5, start + n)

    flat, bell = uniforms(KEY, 100, 4, 5), normals(KEY, 100, 4, 5)
    for n in range(40):
        out = np.full((2, 60), np.nan)
        assert piece(*out, n, *KEY, 32) == flat[32 + n]
        np.testing.assert_array_equal(out[:, :n], [flat[32 : 32 + n], bell[32 : 32 + n]])
        assert np.isnan(out[:, n + 15 :]).all()


def test_keys_tell_names_apart_but_not_types_of_integer():
    assert stream_key(np.int32(1), np.str_("a"), np.uint64(2)) == stream_key(1, "a", 2)
    names = [(), (1,), ("1",), (1, 2), (12,), ("a", "b"), ("ab",), ("a', 'b",), (2**70,)]
    assert len({stream_key(seed, *name) for seed in (0, 1) for name in names}) == 2 * len(names)
    with pytest.raises(TypeError):
        stream_key(1.5)
