"""Finding an average in a live optimizer state."""

from collections.abc import Iterator

from _ema_jax.chains import Found, has_fields, holds, one_average, states_in
from _ema_jax.paths import PyTree
from ema_jax._state import ParamsEmaState, TrailState, typed


def averages_in(opt_state: PyTree) -> Iterator[Found]:
    """Every average in a tree, with its state's own type even if it was restored as a dict."""
    for found in states_in(opt_state):
        trail = found.trail and typed(TrailState, found.trail)
        yield found._replace(state=typed(ParamsEmaState, found.state), trail=trail)


def find(opt_state: PyTree, name: str | None, check_order: bool) -> list[Found]:
    """The parts of the one average that is meant. Raises if there is none, or it is misplaced."""
    everything = list(averages_in(opt_state))
    if not everything:
        raise _no_average(opt_state)
    return one_average(everything, name, check_order)


def _no_average(opt_state: PyTree) -> ValueError:
    hint = ""
    if holds(opt_state, lambda node: has_fields(node, "count", "ema")):
        hint = " It holds the state of optax.ema, which averages the updates, not the weights."
    return ValueError(
        f"The optimizer state holds no average of the weights.{hint} Use "
        "`tx = optax.chain(optimizer, ema_jax.ema(...))` and initialise it with `tx.init` "
        "or, in a run that has begun, with ema_jax.migrate."
    )
