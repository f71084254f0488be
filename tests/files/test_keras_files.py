"""Keras's files: its optimizers and metrics, and the average of `use_ema`."""

import chex
import jax
import keras
import numpy as np
import pytest

from ema_jax import checkpoint
from ema_jax.cli import main
from tests.reference import needs


def keras_run(optimizer, suffix):
    class DistanceMetrics(keras.layers.Dense):
        pass

    norm = keras.layers.BatchNormalization
    layers = [keras.layers.Dense(4), norm(), norm(), keras.layers.Dense(4), DistanceMetrics(2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(optimizer, "mse", metrics=["mae"])
    x = np.random.default_rng(0).normal(size=(8, 4))
    history = []

    def save(step, _):
        model.save(f"{step}.keras") if suffix == ".keras" else model.save_weights(f"{step}{suffix}")
        history.append([[x.numpy() for x in each] for each in (model.weights, optimizer.variables)])

    callback = keras.callbacks.LambdaCallback(on_epoch_end=save)
    model.fit(x, x[:, :2], batch_size=2, epochs=2, callbacks=[callback], verbose=0)
    return model, history


@pytest.mark.parametrize(
    ("use_ema", "suffix"), [(True, ".weights.h5"), (False, ".weights.h5"), (True, ".keras")]
)
def test_keras_layers_and_the_average_of_use_ema(use_ema, suffix, capsys):
    optimizer = keras.optimizers.Adam(0.01, use_ema=use_ema, ema_momentum=0.8)
    model, ((weights, slots), (last_weights, last_slots)) = keras_run(optimizer, suffix)
    # Only a .keras file says that the average lies among the optimizer's arrays.
    are_means = [suffix == ".keras" and bool(x.shape) for x in optimizer.variables]
    assert main(f"average . --all -o mean{suffix}".split()) == 0
    model.load_weights(f"mean{suffix}")
    chex.assert_trees_all_close(
        model.get_weights(), [(a + b) / 2 for a, b in zip(weights, last_weights, strict=True)]
    )
    for variable, first, last, is_mean in zip(
        optimizer.variables, slots, last_slots, are_means, strict=True
    ):
        np.testing.assert_array_equal(variable.numpy(), (first + last) / 2 if is_mean else last)

    assert main(f"average 1{suffix} --ema -o ema{suffix}".split()) == 1
    assert "optimizer.finalize_variable_values" in capsys.readouterr().err
    model.load_weights(f"1{suffix}")
    optimizer.finalize_variable_values(model.trainable_weights)
    if use_ema:  # That advice gives the average.
        named = zip(optimizer.variables, last_slots, strict=True)
        expected = [x for variable, x in named if variable.name.endswith("average")]
        chex.assert_trees_all_equal([x.numpy() for x in model.trainable_variables], expected)


@pytest.mark.slow
def test_keras_optimizers_and_metrics_under_the_users_own_names():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
            self.critic_opt = keras.optimizers.Adam()
            self.stepper = keras.optimizers.Adam()
            self.own_metrics = [keras.metrics.Mean()]
            for optimizer in (self.critic_opt, self.stepper):
                optimizer.build(self.critic.weights)
            self.built = True

    model = Gan()
    state = [*model.critic_opt.variables, *model.stepper.variables, *model.own_metrics[0].variables]
    for n in (1, 3):
        for variable in [*model.critic.weights, *state]:
            variable.assign(np.full(variable.shape, n, variable.dtype))
        model.save_weights(f"{n}.weights.h5")
    checkpoint.write_average("mean.weights.h5", ["1.weights.h5", "3.weights.h5"])
    model.load_weights("mean.weights.h5")
    assert {x for variable in model.critic.weights for x in variable.numpy().flat} == {2}
    assert {x for variable in state for x in variable.numpy().flat} == {3}


def test_use_ema_in_kerass_orbax_checkpoints(tmp_path):
    needs("keras", "3.14")
    needs("orbax.checkpoint", "0.12")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.fit(
        np.eye(4, 3),
        np.eye(4, 2),
        epochs=2,
        callbacks=[keras.callbacks.OrbaxCheckpoint(str(tmp_path / "run"))],
        verbose=0,
    )
    expected = [x.numpy() for x in model.optimizer.variables if x.name.endswith("average")]
    chex.assert_trees_all_equal(jax.tree.leaves(checkpoint.load_ema("run")), expected[::-1])
