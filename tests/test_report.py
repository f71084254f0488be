import chex
import jax
import jax.numpy as jnp
import pytest

import ema_jax
from ema_jax import ema, metrics, select, summary

PARAMS = {
    "w": jnp.array([3, 0], jnp.bfloat16),
    "z": jnp.array([4j]),
    "mask": jnp.array([-jnp.inf]),
    "n": jnp.int32(9),
    "out": jnp.ones(3),
}
TX = ema(0.75, dynamic=False, mask=select(exclude="out"))


class TestMetrics(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_pmap=True)
    def test_values(self):
        first = {**PARAMS, "w": PARAMS["w"] * 0, "z": PARAMS["z"] * 0}
        state = TX.update({"w": PARAMS["w"], "z": PARAMS["z"]}, TX.init(first), first)[1]
        assert self.variant(metrics)(state, PARAMS) == pytest.approx(
            {"ema/step": 1, "ema/decay": 0.75, "ema/distance": 3.75, "ema/relative_distance": 0.75}
        )


def test_metrics_count_skipped_steps():
    tx, w = ema(skip_nonfinite=True), jnp.zeros(1)
    scalars = metrics(tx.update(w + jnp.nan, tx.init(w), w)[1], w)
    assert (scalars["ema/skipped"], scalars["ema/relative_distance"]) == (1, 0)


def test_metrics_of_a_batched_state_name_vmap():
    params = jnp.array([[1.0], [2.0]])
    tx = ema_jax.ema(0.5, dynamic=False)
    state = jax.vmap(lambda w: tx.update(w, tx.init(w), w)[1])(params)
    with pytest.raises(ValueError, match=r"jax.vmap\(ema_jax.metrics\)"):
        metrics(state, 2 * params)
    assert jax.vmap(metrics)(state, 2 * params)["ema/distance"].tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("decay", "step", "says"), [(0.999, 99, True), (0.9, 99, False), (0.999, 9500, False)]
)
def test_the_summary_says_when_the_warm_up_sets_the_decay(decay, step, says):
    tx, w = ema_jax.ema(decay), jnp.ones(1)
    state = tx.update(w, ema_jax.set_ema(tx.init(w), w, step=step), w)[1]
    assert ("every decay from 0.917431 up" in ema_jax.summary(state, w)) == says
    assert ("warm-up" in ema_jax.summary(state, w)) == says


def test_summary_of_shapes_alone_with_names_kept_as_text():
    params = {"a\n\x1b[2J": jnp.ones(250), "重み": jax.random.key(0)}
    lines = summary(jax.eval_shape(ema(compensated=True).init, params), params).splitlines()
    assert lines[1].split() == [r"a\n\x1b[2J", "averaged", "(250,)", "float32", "1,000"]
    assert lines[2].split() == ["重み", "copied", "()", "key<fry>", "8"]
    assert lines[3].endswith("1,008 bytes, and 1,008 for the residual")
