"""No silently wrong model: the mix's rules, and the refusals before it."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from ema_jax import checkpoint, posthoc
from ema_jax._files.formats.packed import Packed
from ema_jax._files.mix import bfloat16, sums


def files(*trees):
    for number, tree in enumerate(trees):
        checkpoint.save(f"m{number}", tree)
    return [f"m{number}" for number in range(len(trees))]


def averaged(*arrays, weights=None, **options):
    return checkpoint.average(files(*({"w": x} for x in arrays)), weights, **options)["w"]


DTYPES = [jnp.bfloat16, np.float16, np.float32, np.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights", [None, [3, 1, 5], [-0.5, 1.5, -2.8e-18]])
def test_within_one_rounding_of_float64(monkeypatch, dtype, weights):
    monkeypatch.setattr(sums, "SUM_BLOCK", 300)
    rng = np.random.default_rng(0)
    arrays = (rng.normal(size=(3, 2000)) * 10.0 ** rng.integers(-3, 4, (3, 2000))).astype(dtype)
    arrays[2, :500] = -arrays[0, :500]  # These cancel, and leave what a float32 sum would lose.
    true = np.average(arrays.astype(np.longdouble), 0, weights)
    result = averaged(*arrays, weights=weights)
    limit = np.spacing(abs(result)).astype(float) * 0.5001 + 1e-15 * abs(arrays.astype(float)).sum(
        0
    )
    assert result.dtype == dtype
    assert (abs(result.astype(np.longdouble) - true) <= limit).all()


@pytest.mark.parametrize("dtype", [*DTYPES, np.complex64, jnp.float8_e5m2])
@pytest.mark.parametrize("weights", [None, [-0.7, 0.4, 1.3]])
def test_a_shared_value_keeps_its_bits(dtype, weights):
    info = jnp.finfo(dtype)
    for value in (-0.0, 0.0, info.smallest_subnormal, 0.1, info.max, -np.inf, np.nan):
        arrays = [np.array([value, n], dtype) for n in (1, 2, 4)]
        assert averaged(*arrays, weights=weights)[:1].tobytes() == arrays[0][:1].tobytes()


@pytest.mark.parametrize(
    ("arrays", "blamed"),
    [
        ([[np.nan, 1], [1, np.nan]], "m0"),
        ([[np.nan, 1], [np.nan, np.inf]], "m1"),
        ([[1, 1], [-np.inf, 1], [1, 1]], "m1"),
        ([[np.inf], [-np.inf]], "m0"),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_value_that_is_not_finite_in_some(arrays, blamed, dtype):
    with pytest.raises(ValueError, match=f"'w' has NaN or infinite values in {blamed}"):
        averaged(*np.array(arrays, dtype))


@pytest.mark.parametrize("second", [1e5, 2e5])
def test_overflow_is_refused(second):
    with pytest.raises(ValueError, match="overflows float16"):
        averaged(np.float32([1e5]), np.float32([second]), dtype=np.float16)


def test_a_weight_of_0_is_not_read_and_empty_leaves_pass():
    assert averaged(np.float32([np.nan]), np.float32([2]), weights=[0, 1]) == 2
    assert averaged(np.ones((0, 3)), np.ones((0, 3))).shape == (0, 3)


def test_a_variance_stays_positive():
    rows = np.float32([[8, 2, -8, 4, 3, 0.25], [1, 2, -9, 0, 1, 0.5]])
    result = checkpoint.average(files(*({"var": x, "mean": x} for x in rows)), [-0.5, 1.5])
    assert result["mean"].tolist() == [-2.5, 2, -9.5, -2, 0, 0.625]
    assert result["var"].tolist() == [1, 2, -9.5, 0, 0, 0.625]


def test_extreme_sums():
    assert averaged(np.float64(1e308), np.float64(1.5e308)) == 1.25e308
    assert averaged(np.float32(1), np.float32(3), weights=[-1, 2]) == 5


def test_a_fits_coefficients_are_weights():
    shares = posthoc.fit([(0.5, 10), (0.6, 10)], 0.45, 10).coefficients
    assert shares.min() < 0
    assert averaged(np.float64(0), np.float64(1), weights=shares) == pytest.approx(shares[1])


def test_two_16_bit_types_need_a_dtype():
    arrays = np.array([1 + 2**-10], np.float16), np.array([2.0**20], jnp.bfloat16)
    with pytest.raises(ValueError, match="float16.*bfloat16.*--dtype"):
        averaged(*arrays)
    expected = np.float32(2**19 + 0.5)
    assert (
        averaged(*arrays, dtype="float32") == averaged(*arrays, like={"w": jnp.ones(1)}) == expected
    )
    with pytest.raises(ValueError, match="not int8"):
        averaged(*arrays, dtype="int8")


def test_a_wider_like_keeps_the_digits():
    arrays = np.array([[1], [1 + 2**-7]], jnp.bfloat16)
    assert averaged(*arrays, like={"w": jnp.ones(1)}) == 1 + 2**-8


@pytest.mark.parametrize("order", [1, -1])
def test_a_tied_head_that_one_file_leaves_out(order):
    one, three = np.ones((2, 2), np.float32), np.full((2, 2), 3, np.float32)
    tied = {"wte.weight": one, "lm_head.weight": one}
    checkpoint.write_average("out", files(*[tied, {"wte.weight": three}][::order]))
    assert {k: x[0, 0] for k, x in checkpoint.load("out").items()} == dict.fromkeys(tied, 2)
    with pytest.raises(ValueError, match="lm_head.*missing"):
        checkpoint.average(files(tied | {"lm_head.weight": three}, {"wte.weight": three}))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, jnp.float8_e4m3fn, np.int32])
@pytest.mark.parametrize(
    "names", [("w", "scale"), ("a.weight", "a.weight_scale_inv"), ("q/a/w", "scales/a/w")]
)
def test_quantised_weights(dtype, names):
    def tree(value, scale, other=0):
        parts = np.full((1, 1), value, dtype), np.float32([scale])
        return dict(zip(names, parts, strict=True)) | {"b.bias": np.float32([other])}

    with pytest.raises(ValueError, match="Dequantise"):
        checkpoint.average(files(tree(100, 0.01), tree(50, 0.02)))
    assert checkpoint.average(files(tree(2, 0.5), tree(2, 0.5, 4)))["b.bias"] == 2


def test_integers_under_one_scale_are_refused_too():
    with pytest.raises(ValueError, match="Dequantise"):
        checkpoint.average(files(*({"w": np.int8([n]), "w_scale": np.ones(1)} for n in (1, 3))))


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_greedy_soup(mode, sign):
    paths = files(*({"w": np.float32(x)} for x in (9, -2, np.nan, 1, 3, -3.5)))
    soup = checkpoint.soup(paths, lambda p: sign * abs(p["w"]), mode=mode)
    assert soup == ({"w": -0.5}, ["m3", "m1"], sign * 0.5)
    with pytest.raises(ValueError, match="NaN for every"):
        checkpoint.soup(paths, lambda p: np.nan)


def test_a_soup_reads_each_model_a_few_times(monkeypatch):
    values = np.random.default_rng(0).normal(size=(20, 8)).astype("f4")
    paths, reads, read_many = files(*({"w": x} for x in values)), [], Packed.read_many
    monkeypatch.setattr(Packed, "read_many", lambda x: reads.extend(x) or read_many(x))
    seen = []
    soup = checkpoint.soup(paths, lambda p: seen.append(p["w"]) or 0)
    assert soup.members == paths
    assert len(reads) < 4 * len(paths)
    for count, tried in enumerate(seen[20:], 2):
        np.testing.assert_allclose(tried, values[:count].mean(0, float), rtol=1e-7)
    np.testing.assert_array_equal(soup.params["w"], seen[-1])


@pytest.mark.parametrize("count", [2, 3, 4, 5, 7, 16, 17])
def test_a_mean_of_bfloat16_has_the_bits_of_a_sum_in_float64(monkeypatch, count):
    """Every finite value meets others that are up to 20 binades away, of either sign."""
    monkeypatch.setattr(bfloat16, "_BLOCK", 1000)
    rng = np.random.default_rng(count)
    first = np.tile(np.arange(0x7F80), 5)[:-1]  # An odd number of them.
    offsets = rng.integers(-20 * 128, 1, (count, first.size)) // rng.choice([1, 64], first.size)
    signs = rng.integers(2, size=offsets.shape) << 15
    arrays = (np.maximum(first + offsets, 0) | signs).astype(np.uint16).view(jnp.bfloat16)
    total = functools.reduce(np.add, arrays.astype(np.float64))
    expected = (total * (1 / count)).astype(np.float32).astype(jnp.bfloat16)
    np.testing.assert_array_equal(averaged(*arrays).view(np.uint16), expected.view(np.uint16))


def test_more_small_leaves_than_one_bundle_holds():
    first = {f"w{n}": np.float32([n, -n]) for n in range(1100)}
    mean = checkpoint.average(files(first, {name: 3 * x for name, x in first.items()}))
    assert {name: x.tolist() for name, x in mean.items()} == {
        name: (2 * x).tolist() for name, x in first.items()
    }


def test_a_soup_scores_the_mean_where_a_model_equals_the_members_sum():
    seen = []

    def evaluate(params):
        seen.append(params["w"][0])
        return 0

    result = checkpoint.soup(files(*({"w": np.float64([n])} for n in (0, 1, 1))), evaluate)
    assert seen[3:] == [1 / 2, pytest.approx(2 / 3)]
    assert result.params["w"][0] == pytest.approx(2 / 3)
