"""`ema-jax demo`."""

import argparse

from ema_jax._ema import ema
from ema_jax._files.storage.locations import is_remote, location
from ema_jax._text import printable, require
from ema_jax.cli.example import sgd, train
from ema_jax.cli.plots import Plot
from ema_jax.cli.report import Report


def run(arguments: argparse.Namespace) -> Report:
    if arguments.steps < 1:
        raise ValueError(f"--steps must be at least 1, but is {arguments.steps}.")
    if not 0 <= arguments.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2**32 - 1, but is {arguments.seed}.")

    # Whatever can fail comes before the training: the decay, the extras and the folder.
    average = ema(arguments.decay)
    mnist1d = require("mnist1d.data", "demo")
    folder = location(arguments.output)
    plot = Plot(folder / "accuracy.png", "demo")
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)

    history = train(mnist1d.make_dataset(), sgd(), average, arguments.steps, arguments.seed)
    raw, averaged = history[arguments.steps]
    plot.axes.plot(list(history), list(history.values()), label=["raw weights", "averaged weights"])
    plot.axes.set(title="A CNN on MNIST-1D", xlabel="step", ylabel="test accuracy (%)")
    plot.axes.legend()
    plot.save()
    lines = [
        f"Test accuracy after {arguments.steps:,} steps",
        f"  raw weights       {raw:.1f}%",
        f"  averaged weights  {averaged:.1f}%",
        printable(f"Wrote {plot.path}"),
    ]
    return Report({}, lines)
