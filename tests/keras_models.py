"""Keras models whose weights follow a closed form, for the callback's tests."""

import keras
import numpy as np


class Counter(keras.layers.Layer):
    """Outputs its one weight, `w`."""

    def build(self, input_shape):
        self.w = self.add_weight(shape=(), initializer="zeros", name="w")

    def call(self, x):
        return x * 0 + self.w


def loss(target, output):
    """Where the target is negative, the gradient is -1. Elsewhere, the squared error."""
    return keras.ops.where(target < 0, -output, (output - target) ** 2)


def counting_model(optimizer=None, names=("counter",)):
    """Each step of training on `counting(...)` adds 1 to each layer's `w`, which starts at 0."""
    inputs = keras.Input((1,))
    outputs = sum(Counter(name=name)(inputs) for name in names)
    model = keras.Model(inputs, outputs)
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss)
    return model


def counting(epochs, steps=1, target=None):
    """Arguments for `fit`. With a `target`, validation scores `(w - target) ** 2`."""
    x = np.ones((steps, 1), np.float32)
    arguments = dict(x=x, y=-x, batch_size=1, epochs=epochs, verbose=0)
    if target is not None:
        arguments["validation_data"] = (x[:1], x[:1] * target)
    return arguments


def flat_average(steps, decay=0.5):
    """The average of `w` after this many steps: 0.5, 1.25, 2.125, 3.0625, ... at a decay of 0.5."""
    return steps - decay * (1 - decay**steps) / (1 - decay)


def w(model):
    return float(model.get_weights()[0])


def at(hook, action):
    """A callback that calls `action()` at one hook."""
    callback = keras.callbacks.Callback()
    setattr(callback, hook, lambda *args, **kwargs: action())
    return callback


def interrupt(after=0):
    """An action that raises `KeyboardInterrupt`, once it has been called `after` times."""
    calls = []

    def action():
        calls.append(None)
        if len(calls) > after:
            raise KeyboardInterrupt

    return action


X = np.random.default_rng(0).normal(1, 1, (48, 4)).astype(np.float32)


FIT = dict(x=X, y=X, batch_size=8, shuffle=False, verbose=0)


def new_model(dtype=None, accumulate=None, **options):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = (
        layers.Dense(8, dtype=dtype, name="wide"),
        layers.BatchNormalization(momentum=0.5, dtype=dtype),
    )
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dropout(0.1), layers.Dense(4)])
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5, gradient_accumulation_steps=accumulate)
    if dtype == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0**20)
    model.compile(optimizer, "mse", **options)
    return model
