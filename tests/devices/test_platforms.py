"""Each platform's own way through a step, run on whatever device is here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ema_jax import ema
from tests.reference import float64_average

DECAYS = [0.0, 1.0, 0.5, 1.0, 0.75]


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu"])
@pytest.mark.parametrize("every", [1, 2])
def test_each_way_gives_the_average(monkeypatch, platform, every):
    def chosen(**ways):
        return ways.get(platform, ways["default"])()

    monkeypatch.setattr(jax.lax, "platform_dependent", chosen)
    tx = ema(lambda step: jnp.array(DECAYS)[step], every=every, compensated=True)
    weights = [jnp.zeros(2**15), jnp.zeros(2**15 + 1)]
    state, history = tx.init(weights), []
    for value in range(1, 6):
        state = tx.update([x + value for x in weights], state, weights)[1]
        history.append([np.unique(leaf).item() for leaf in state.ema_params])
    decays = DECAYS if every == 1 else [1, 0, 1, 0.5, 1]
    np.testing.assert_allclose(history, float64_average([0, 0], range(1, 6), decays), rtol=1e-6)


@pytest.mark.parametrize(("first", "skipped"), [(np.nan, 1), (3e38, 0)])
def test_skipping_looks_at_every_leaf_and_does_not_overflow(first, skipped):
    tx, weights = ema(skip_nonfinite=True), [jnp.zeros(2)] * 2
    assert (
        tx.update([jnp.full(2, first), weights[1]], tx.init(weights), weights)[1].ema_skipped
        == skipped
    )
