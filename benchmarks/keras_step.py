"""A Keras train step with `Ema`, beside one with `use_ema=True` and one with neither."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

from benchmarks.timing import CALLS, Contender, in_turn, print_machine, print_table, ratio
from ema_jax.keras import Ema

STEPS = 24
MODELS = {"Transformer, 3.2M weights": (256, 32), "Transformer, 0.2M weights": (64, 8)}


def fitter(width: int, batch: int, use_ema: bool = False, callbacks: tuple = ()) -> Contender:
    layers = keras.layers
    x = inputs = keras.Input((32, width))
    for _ in range(4):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width // 4)(y, y)
        y = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(y)
    model = keras.Model(inputs, x)
    model.compile(keras.optimizers.AdamW(use_ema=use_ema), "mse")
    data = np.random.default_rng(0).standard_normal((STEPS * batch, 32, width), np.float32)

    def fit() -> None:
        model.fit(data, data, batch, verbose=0, callbacks=[*callbacks])
        model.set_weights(model.get_weights())  # use_ema ends with one buffer in two variables.

    return Contender(fit, 0)


def main() -> None:
    print_machine()
    rows = []
    for name, size in MODELS.items():
        contenders = {
            "none": fitter(*size),
            "theirs": fitter(*size, use_ema=True),
            "ours": fitter(*size, callbacks=(Ema(),)),
        }
        none, theirs, ours = in_turn(contenders, 150 if size[0] > 64 else 60).values()
        step = f"{np.median(none) * CALLS / STEPS * 1000:.0f}"
        rows.append((name, step, ratio(theirs, none), ratio(ours, none), ratio(ours, theirs)))
    print_table(("Model", "A step, ms", "use_ema / none", "Ema / none", "Ema / use_ema"), rows)


if __name__ == "__main__":
    main()
