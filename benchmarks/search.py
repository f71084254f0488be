"""How much of a fine grid's best gain `ema-jax search` finds, and how much of that `follow` keeps.

A gain is over the last checkpoint. The grid is every window, and powers 19% apart. All are scored
by the same validation loss, on averages that are made in memory.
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
from ema_jax._files.follow.weighting import Weighting
from ema_jax.cli import example

BUDGETS = 6, 12
WEIGHTINGS = [
    *(Weighting(sigma_rel=x) for x in (0.05, 0.08, 0.1, 0.12, 0.15, 0.2)),
    Weighting(decay=1),
]

Run = tuple[dict[int, Any], Callable[[Any], Any]]  # The weights by step, and their loss.


def language_model(rate: float, steps: int, seed: int, decays: bool = False) -> Run:
    end = 0 if decays else rate
    tx = byte_transformer.adamw(optax.warmup_cosine_decay_schedule(0, rate, 100, steps, end))
    weights = {step: params for step, params, _ in byte_transformer.training(tx, steps, seed)}
    windows = byte_transformer.corpus().validation[::2]
    return weights, lambda params: byte_transformer.held_out_loss(params, windows)


def classifier(rate: optax.ScalarOrSchedule, steps: int, every: int, seed: int) -> Run:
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
    "Transformer, cosine decay": functools.partial(language_model, 0.004, 1600, 2, decays=True),
    "CNN, linear decay": functools.partial(
        classifier, optax.linear_schedule(0.1, 0, 2000), 2000, 100, seed=3
    ),
}


def compare(weights: dict[int, Any], loss: Callable[[Any], Any]) -> tuple[list[Any], list[Any]]:
    steps = list(weights)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *weights.values())

    @functools.cache
    def loss_of(candidate: search.Candidate) -> float:
        def mean(leaf: np.ndarray) -> np.ndarray:
            return np.average(leaf[list(candidate.indexes)], 0, candidate.weights).astype(
                leaf.dtype
            )

        return float(loss(jax.tree.map(mean, stacked)))

    grid = [search.Candidate(f"last {k}", "window", range(-k, 0)) for k in range(2, len(steps) + 1)]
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
        row.append(f"{(baseline - min(losses)) / max(baseline - loss_of(best), 1e-9):.1%}")
    gain = baseline - min(losses)
    followed = [loss_of(as_followed(steps, each)) for each in WEIGHTINGS]
    return row, [f"{gain:.4f}", *(f"{baseline - each:+.4f}" for each in followed)]


def as_followed(steps: list[int], weighting: Weighting) -> search.Candidate:
    shares = [1.0]
    for count in range(2, len(steps) + 1):
        share = weighting.share_of_last(list(steps[:count]), shares[-1])
        shares = [*(each * (1 - share) for each in shares), share]
    return search.Candidate(str(weighting), "power", range(len(steps)), tuple(shares))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    results = {name: compare(*train()) for name, train in RUNS.items()}
    header = "Run", "Checkpoints", "Grid", "Last", "Grid's best", "Which"
    rows = [[name, *searched] for name, (searched, _) in results.items()]
    print_table([*header, *(f"Found with {budget}" for budget in BUDGETS)], rows)
    rows = [[name, *followed] for name, (_, followed) in results.items()]
    print_table(["Gain", "`search`", *(f"`{each}`" for each in WEIGHTINGS)], rows)


if __name__ == "__main__":
    main()
