"""Keras's files: its optimizers and metrics, and the average of `use_ema`."""

import chex
import h5py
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
def test_keras_layers_and_the_average_of_use_ema(use_ema, suffix):
    optimizer = keras.optimizers.Adam(0.01, use_ema=use_ema, ema_momentum=0.8)
    model, ((weights, slots), (last_weights, last_slots)) = keras_run(optimizer, suffix)
    is_average = [variable.name.endswith("average") for variable in optimizer.variables]
    assert main(f"average . --all -o mean{suffix}".split()) == 0
    model.load_weights(f"mean{suffix}")
    chex.assert_trees_all_close(
        model.get_weights(), [(a + b) / 2 for a, b in zip(weights, last_weights, strict=True)]
    )
    for variable, first, last, is_mean in zip(
        optimizer.variables, slots, last_slots, is_average, strict=True
    ):
        np.testing.assert_array_equal(variable.numpy(), (first + last) / 2 if is_mean else last)

    assert main(f"average 1{suffix} --ema -o ema{suffix}".split()) == (0 if use_ema else 1)
    if use_ema:
        model.load_weights(f"ema{suffix}")
        expected = [x for x, is_mean in zip(last_slots, is_average, strict=True) if is_mean]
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


class Temperature(keras.layers.Layer):
    def build(self, _):
        self.value = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * self.value


def with_young_average(layers, share=0.05):
    """Saves a model whose average has made only `share` of each weight's move from its start."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), *layers()])
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    averages = [x for x in model.optimizer.variables if x.name.endswith("average")]
    rng = np.random.default_rng(0)
    for variable, average in zip(model.trainable_variables, averages, strict=True):
        move, jitter = rng.normal(scale=0.05, size=(2, *variable.shape))
        average.assign(variable.numpy() + share * (move + jitter / 4))
        variable.assign(variable.numpy() + move)
    model.save_weights("1.weights.h5")
    return model, [average.numpy() for average in averages]


Dense = keras.layers.Dense
LAYERS = {
    "norms of one shape": lambda: [
        Dense(32),
        keras.layers.LayerNormalization(),
        Dense(32),
        keras.layers.BatchNormalization(),
        Dense(1),
    ],
    "a kernel that starts at zero": lambda: [Dense(8), Dense(1, kernel_initializer="zeros")],
    "slopes that start at zero": lambda: [Dense(32), keras.layers.PReLU(), Dense(1)],
    "a scalar first": lambda: [Temperature(), Dense(4)],
    "a frozen layer like the first": lambda: [Dense(8), Dense(8, trainable=False), Dense(1)],
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_young_average_goes_to_its_own_layers(name):
    model, expected = with_young_average(LAYERS[name])
    assert main("average 1.weights.h5 --ema -o out.weights.h5".split()) == 0
    model.load_weights("out.weights.h5")
    chex.assert_trees_all_equal([x.numpy() for x in model.trainable_variables], expected)


def test_layers_that_values_cannot_tell_apart_are_a_doubt(doubts):
    with_young_average(lambda: [Dense(4), Temperature(), Temperature()])
    assert main("average 1.weights.h5 --ema -o out.weights.h5".split()) == 0
    assert "a close call for 'layers/temperature" in doubts.pop()


def with_assigned(layers, weights, averages):
    """Saves a model whose trainable variables, and their averages, have these values."""
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.SGD(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    variables = [*model.trainable_variables, *model.optimizer.variables[2:]]
    for variable, values in zip(variables, [*weights, *averages], strict=True):
        variable.assign(values)
    model.save_weights("1.weights.h5")
    return model


KERNEL = np.random.default_rng(0).normal(size=(4, 4)).astype("f4")
BIAS = np.float32([0.1, -0.1, 0.1, -0.1])
YOUNG_BIAS = np.float32([1, 1, -1, -1]) / 1000  # Its bias has since moved another way.


def test_a_frozen_norm_that_is_still_all_ones_takes_no_average():
    layers = [Dense(4), keras.layers.BatchNormalization(trainable=False)]
    model = with_assigned(layers, [KERNEL, BIAS], [KERNEL, YOUNG_BIAS])
    assert main("average 1.weights.h5 --ema -o out.weights.h5".split()) == 0
    model.load_weights("out.weights.h5")
    chex.assert_trees_all_equal(model.get_weights()[1:3], [YOUNG_BIAS, np.ones(4, "f4")])


def test_a_frozen_norm_that_fits_by_chance_is_a_doubt(doubts):
    scale = keras.initializers.Constant(1 - 100 * YOUNG_BIAS[::-1] + BIAS / 2)
    layers = [Dense(4), keras.layers.BatchNormalization(trainable=False, gamma_initializer=scale)]
    with_assigned(layers, [KERNEL, BIAS], [KERNEL, YOUNG_BIAS])
    assert main("average 1.weights.h5 --ema -o out.weights.h5".split()) == 0
    assert "a close call for 'layers/batch_normalization" in doubts.pop()


@pytest.mark.parametrize(("share", "is_a_doubt"), [(0.1, True), (0.01, False)])
def test_what_lies_between_an_average_and_momentum_is_a_doubt(doubts, share, is_a_doubt):
    with_assigned([Dense(4)], [KERNEL, BIAS], [share * KERNEL, share * BIAS])
    assert main("average 1.weights.h5 1.weights.h5 -o out.weights.h5".split()) == 0
    assert ["seems to hold the average" in text for text in doubts] == [True] * is_a_doubt
    doubts.clear()


def test_an_average_that_cannot_be_paired_is_a_doubt():
    with_young_average(lambda: [Dense(4), Dense(3)])
    with h5py.File("1.weights.h5", "r+") as file:
        del file["optimizer/vars/4"]  # The second kernel's.
    with pytest.warns(UserWarning, match="seems to hold the average of Keras's use_ema"):
        checkpoint.write_average("out.weights.h5", ["1.weights.h5"] * 2)
