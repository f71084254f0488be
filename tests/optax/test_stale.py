"""A run with no average, restored by Flax into a state that has one."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training import checkpoints, train_state

import ema_jax
from ema_jax import checkpoint
from tests.checkpoint.test_orbax import saved

GRADS = {"w": -jnp.ones(3)}


def new_state(cls, *transforms):
    tx = optax.chain(optax.adam(1.0), *transforms)
    return cls.create(apply_fn=None, params={"w": jnp.full(3, 0.014)}, tx=tx)


def stepped(state, steps):
    return jax.lax.fori_loop(0, steps, lambda _, s: s.apply_gradients(grads=GRADS), state)


@pytest.fixture(scope="module")
def stale(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flax")
    checkpoints.save_checkpoint(folder, stepped(new_state(train_state.TrainState), 14), 14)
    return checkpoints.restore_checkpoint(folder, new_state(ema_jax.TrainState, ema_jax.ema()))


@pytest.mark.parametrize(
    "look",
    [
        lambda state, _: state.ema_params,
        lambda state, _: state.apply_gradients(grads=GRADS),
        lambda state, _: ema_jax.ema_params(state.opt_state, state.params),
        lambda state, folder: checkpoint.export(folder / "run", state),
        lambda state, folder: checkpoint.load_ema(saved(folder / "c", state)),
    ],
)
def test_it_is_reported_wherever_it_shows(stale, tmp_path, look):
    with pytest.warns(UserWarning, match="step 14, but its average is at step 0.*migrate"):
        look(stale, tmp_path)


def test_mini_steps_do_not_count_as_the_runs_age():
    """After 40 calls of MultiSteps(k=8), an average at step 5 is as old as the run."""
    inner = optax.chain(optax.sgd(1.0), ema_jax.ema(0.999, dynamic=False))
    tx = optax.MultiSteps(inner, 8).gradient_transformation()
    state = stepped(ema_jax.TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=tx), 40)
    assert state.step == 40
    assert state.params["w"][0] == 5
    assert state.ema_params["w"][0] == pytest.approx(0.015, rel=0.01)  # Far off, and no warning.

    older = state.replace(opt_state=state.opt_state._replace(gradient_step=jnp.int32(30)))
    with pytest.warns(UserWarning, match="run is at step 30, but its average is at step 5"):
        _ = older.ema_params


def test_a_young_average_that_is_meant_is_not(stale):
    assert stale.replace(check_order=False).ema_params["w"][0] == pytest.approx(0.014)
    assert stale.set_ema({"params": GRADS}, step=0).ema_params["w"][0] == -1
    old = stepped(new_state(train_state.TrainState), 14)
    migrated = ema_jax.TrainState.from_state(old, stale.tx, step=0)
    assert migrated.ema_params["w"][0] == old.params["w"][0]
    assert 14 < stepped(migrated, 3).ema_params["w"][0] < 17


@pytest.mark.parametrize("size", [100, 2**22 + 1])
def test_weights_that_were_loaded_late_show_in_a_model_of_large_leaves(size):
    opt_state = ema_jax.ema().init({"w": jnp.zeros(size)})
    with pytest.warns(UserWarning, match="has taken no step, but differs from the weights"):
        ema_jax.ema_params(opt_state, {"w": jnp.ones(size)})
