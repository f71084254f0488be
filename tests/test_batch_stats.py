import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ema_jax import recompute_batch_stats

ROWS = np.sort(np.random.default_rng(0).normal(3, 2, (50, 4)), axis=0).astype(np.float32)
BATCHES = [ROWS[:5], ROWS[5:5], ROWS[5:37], ROWS[37:]]  # Sorted, so their means differ.


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        ends = [nn.BatchNorm(False, momentum=m, name=f"m{m}")(x) for m in (0.0, 0.9, 0.9999)]
        frozen = nn.BatchNorm(True, epsilon=0, name="frozen")(x)
        return ends, nn.BatchNorm(False, name="after_frozen")(frozen)


VARIABLES = Net().init(jax.random.key(0), ROWS)


@jax.jit
def apply(variables, x):
    return Net().apply(variables, x, mutable=["batch_stats"])[1]


def test_first_layers_get_the_statistics_of_all_rows():
    stale = jax.tree.map(lambda x: x + 3, VARIABLES["batch_stats"])
    variables = {"params": VARIABLES["params"], "batch_stats": stale}
    fresh = recompute_batch_stats(apply, variables, iter(BATCHES))
    rows = ROWS.astype(np.float64)
    expected = {f"m{m}": {"mean": rows.mean(0), "var": rows.var(0)} for m in (0.0, 0.9, 0.9999)}
    expected["frozen"] = stale["frozen"]
    expected["after_frozen"] = {"mean": (rows.mean(0) - 3) / 2, "var": rows.var(0) / 4}
    chex.assert_trees_all_close(fresh["batch_stats"], expected, atol=3e-6)
    chex.assert_trees_all_equal(fresh["params"], variables["params"])


def test_float16_statistics_labelled_batches_and_varying_lengths():
    variables = jax.tree.map(lambda x: x.astype(jnp.float16), VARIABLES)
    batches = [{"x": x.reshape(1, -1, 4), "y": np.zeros(1)} for x in (ROWS[:10], ROWS[10:])]
    fresh = recompute_batch_stats(lambda v, batch: apply(v, batch["x"]), variables, batches)
    chex.assert_trees_all_equal_dtypes(fresh, variables)
    np.testing.assert_allclose(fresh["batch_stats"]["m0.9"]["var"], ROWS.var(0), rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "batches", "message"),
    [
        (apply, [], "is empty"),
        (apply, [(ROWS, ROWS[:2])], "leading axis"),
        (apply, [ROWS, ROWS * np.nan], "Batch 1 .* non-finite"),
        (lambda v, x: (x, apply(v, x)), BATCHES, "collections alone"),
        (lambda v, x: v, BATCHES, "training mode"),
    ],
)
def test_bad_input(function, batches, message):
    with pytest.raises(ValueError, match=message):
        recompute_batch_stats(function, VARIABLES, batches)
