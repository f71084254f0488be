"""The demo's accuracy over three seeds, and the rounding error of each way to store an average."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from mnist1d.data import make_dataset

import ema_jax
from benchmarks.timing import print_machine, print_table
from ema_jax.cli.example import sgd, train

STEPS = 4000
STORAGE = {
    "float32": {},
    "float32, every=10": dict(every=10),
    "compensated": dict(compensated=True),
    "bfloat16": dict(dtype="bfloat16"),
    "bfloat16, every=10": dict(dtype="bfloat16", every=10),
    "float16": dict(dtype="float16"),
}


def demo() -> None:
    data, rows = make_dataset(), []
    for label, rate, options in [
        ("constant 0.05", 0.05, "float32"),
        ("constant 0.05", 0.05, "bfloat16"),
        ("cosine from 0.05", optax.cosine_decay_schedule(0.05, STEPS), "float32"),
    ]:
        average = ema_jax.ema(**STORAGE[options])
        scores = np.array([train(data, sgd(rate), average, STEPS, s)[STEPS] for s in range(3)])
        cells = [
            ", ".join(f"{x:.1f}" for x in row) + f" (mean {row.mean():.1f})" for row in scores.T
        ]
        rows.append((label, options, *cells))
    print_table(("Learning rate", "Average", "Raw, %", "Averaged, %"), rows)


def rounding_error(decay: float, options: dict, start: float, stride: float | None) -> str:
    """Against float64, over five horizons of a random walk. By default it ends 0.1 away."""
    steps, rng = round(5 / (1 - decay)), np.random.default_rng(0)
    width = 32 if stride is None else 512
    walk = np.float32(
        start + rng.normal(0, stride or 0.1 / np.sqrt(steps), (steps, width)).cumsum(0)
    )
    k = options.get("every", 1)
    seen = walk[k - 1 :: k]
    expected = start * decay**steps + (1 - decay**k) * decay ** np.arange(0, steps, k)[::-1] @ seen
    tx = ema_jax.ema(decay, dynamic=False, **options)
    first = jnp.full(width, start)
    state = ema_jax.set_ema(tx.init(first), first, step=0)
    state, _ = jax.lax.scan(lambda state, w: (tx.update(w * 0, state, w)[1], None), state, walk)
    return (
        f"{np.linalg.norm(np.float64(state.ema_params) - expected) / np.linalg.norm(expected):.1e}"
    )


def main() -> None:
    print_machine()
    for title, start, stride, decays in [
        ("Slow walk near 1.5", 1.5, None, (0.99, 0.999, 0.9999, 0.99999, 0.999999)),
        ("Steps of 3e-4 from 0.02", 0.02, 3e-4, (0.99, 0.999, 0.9999, 0.99999)),
    ]:
        rows = [
            (name, *(rounding_error(decay, options, start, stride) for decay in decays))
            for name, options in STORAGE.items()
        ]
        print_table((f"{title}: RMS relative error at decay", *map(str, decays)), rows)
    demo()


if __name__ == "__main__":
    main()
