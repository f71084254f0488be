"""How much of a fine grid's best gain over the last checkpoint `ema-jax search` finds.

Each run is trained at a constant rate. The grid is every window, and powers 19% apart. The grid and
the search are scored by the same validation loss, on averages that are made in memory.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import mnist1d.data
import numpy as np
import optax

import ema_jax
from benchmarks import byte_transformer
from benchmarks.timing import print_machine, print_table
from ema_jax._files import search
from ema_jax.cli import example

BUDGETS = 6, 12

Run = tuple[dict[int, Any], Callable[[Any], Any]]  # The weights by step, and their loss.


def language_model(rate: float, steps: int, seed: int) -> Run:
    tx = byte_transformer.adamw(optax.linear_schedule(0, rate, 100))
    weights = {step: params for step, params, _ in byte_transformer.training(tx, steps, seed)}
    windows = byte_transformer.corpus().validation[::2]
    return weights, lambda params: byte_transformer.held_out_loss(params, windows)


def classifier(rate: float, steps: int, every: int, seed: int) -> Run:
    data = mnist1d.data.make_dataset()
    tx = optax.chain(example.sgd(rate), ema_jax.ema())
    state = example.create_state(example.CNN(), data["x"][:1], tx, seed)
    step = jax.jit(functools.partial(example.train_step, axis=None))
    rng = np.random.default_rng(seed)
    weights = {}
    for done in range(1, steps + 1):
        rows = rng.integers(len(data["x"]), size=example.BATCH)
        state = step(state, data["x"][rows], data["y"][rows])
        if done % every == 0:
            weights[done] = state.variables

    @jax.jit
    def loss(variables: Any) -> jax.Array:
        logits: Any = example.CNN().apply(variables, data["x_test"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, data["y_test"]).mean()

    return weights, loss


RUNS: dict[str, Callable[[], Run]] = {
    "Transformer, rate 0.004": functools.partial(language_model, 0.004, 3000, seed=0),
    "Transformer, rate 0.016": functools.partial(language_model, 0.016, 1600, seed=1),
    "CNN, rate 0.05": functools.partial(classifier, 0.05, 4000, 50, seed=0),
    "CNN, rate 0.2": functools.partial(classifier, 0.2, 3000, 100, seed=1),
    "CNN, rate 0.01": functools.partial(classifier, 0.01, 2000, 200, seed=2),
}


def compare(weights: dict[int, Any], loss: Callable[[Any], Any]) -> list[Any]:
    steps = list(weights)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *weights.values())

    @functools.cache
    def loss_of(candidate: search.Candidate) -> float:
        def mean(leaf: np.ndarray) -> np.ndarray:
            return np.average(leaf[-candidate.length :], 0, candidate.weights).astype(leaf.dtype)

        return float(loss(jax.tree.map(mean, stacked)))

    grid = [search.Candidate(f"last {k}", "window", k) for k in range(2, len(steps) + 1)]
    grid += [search.power(steps, exponent) for exponent in np.geomspace(0.25, 128, 37)]
    grid += search.powers(steps)
    baseline = loss_of(search.BASELINE)
    best = min(grid, key=loss_of)
    row = [len(steps), len(grid), f"{baseline:.4f}", f"{loss_of(best):.4f}", best.name]
    for budget in BUDGETS:
        losses = []
        search.explore(
            steps, lambda x, seen=losses: seen.append(loss_of(x)) or seen[-1], budget, False
        )
        row.append(f"{(baseline - min(losses)) / (baseline - loss_of(best)):.1%}")
    return row


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    rows = [[name, *compare(*train())] for name, train in RUNS.items()]
    header = "Run", "Checkpoints", "Grid", "Last", "Grid's best", "Which"
    print_table([*header, *(f"Found with {budget}" for budget in BUDGETS)], rows)


if __name__ == "__main__":
    main()
