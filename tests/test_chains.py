"""Every optax wrapper, with the average after it, inside it and alone within it.

The outcomes are read from the manual's table, so the two cannot part.
"""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import ema_jax
from ema_jax import ema_params, select
from tests.reference import float64_average, needs, stepper

CALLS = 8
EVERY, SECOND = range(CALLS), range(1, CALLS, 2)
PART = {"a": True, "b": False}


def ema(decay=0.5, **options):
    return ema_jax.ema(decay, dynamic=False, **options)


def by_hand(tx):
    return optax.GradientTransformation(tx.init, tx.update)


def early(step):
    return step < 5


# For each: how it wraps a transform, and the calls after which the weights are real.
WRAPPERS = {
    "chain": (lambda tx: optax.chain(optax.identity(), tx), EVERY),
    "named_chain": (lambda tx: optax.named_chain(("a", optax.identity()), ("b", tx)), EVERY),
    "with_extra_args_support": (lambda tx: optax.with_extra_args_support(by_hand(tx)), EVERY),
    "inject_hyperparams": (lambda tx: optax.inject_hyperparams(lambda x: tx)(1.0), EVERY),
    "masked": (lambda tx: optax.masked(tx, PART), EVERY),
    "partition": (lambda tx: optax.multi_transform({True: tx, False: tx}, PART), EVERY),
    "selective_transform": (lambda tx: optax.selective_transform(tx, freeze_mask=PART), EVERY),
    "apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 3), EVERY),
    "conditionally_mask": (lambda tx: optax.conditionally_mask(tx, early), EVERY),
    "conditionally_transform": (lambda tx: optax.conditionally_transform(tx, early), EVERY),
    "MultiSteps": (lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(), SECOND),
    "apply_every": (lambda tx: optax.chain(optax.apply_every(2), tx), SECOND),
    "flatten": (optax.flatten, EVERY),
    "lookahead": (lambda tx: optax.lookahead(tx, 2, 0.5), EVERY),
    "monitor": (lambda tx: optax.monitor({"measure": tx}), EVERY),
    "lbfgs": (lambda tx: optax.lbfgs(0.01, linesearch=tx), EVERY),
    "sam": (lambda tx: contrib.sam(tx, optax.sgd(0.05), reset_state=False), SECOND),
    "schedule_free": (lambda tx: contrib.schedule_free(tx, 0.1), EVERY),
    "mechanize": (lambda tx: contrib.mechanize(tx, s_init=0.1), EVERY),
    "galore": (lambda tx: contrib.galore(0.1, rank=1, base_optimizer=tx), EVERY),
    "split_real_and_imaginary": (contrib.split_real_and_imaginary, EVERY),
}
ALIASES = {"multi_transform", "inject_stateful_hyperparams", "scale_by_galore"}
PLACES = {
    "after": lambda wrap: optax.chain(wrap(optax.sgd(0.1)), ema()),
    "inside": lambda wrap: wrap(optax.chain(optax.sgd(0.1), ema())),
    "around": lambda wrap: optax.chain(optax.sgd(0.1), wrap(ema())),
}


def manual():
    page = (pathlib.Path(__file__).parents[1] / "docs" / "wrappers.md").read_text("utf-8")
    for names, *cells in re.findall(
        r"^\| (`.*?) \| (\w+) \| (\w+) \| (\w+) \|", page, re.MULTILINE
    ):
        for name in re.findall(r"`(?:contrib\.)?(\w+)`", names):
            yield from ((name, place, cell) for place, cell in zip(PLACES, cells, strict=True))


def test_the_table_has_every_wrapper():
    needs("optax", "0.2.7")

    def takes_a_transform(function):
        hints = getattr(getattr(function, "__init__", None), "__annotations__", {})
        hints = hints or getattr(function, "__annotations__", {})
        return any("GradientTransformation" in str(x) for k, x in hints.items() if k != "return")

    found = {n for m in (optax, contrib) for n, f in vars(m).items() if takes_a_transform(f)}
    assert {"MultiSteps", "sam"} <= found - ALIASES - {"sophia"} <= WRAPPERS.keys()
    assert {name for name, _, _ in manual()} == WRAPPERS.keys()


def run(name, place):
    """The state, and the weights at first and after each call."""
    params = {"a": jnp.arange(6.0).reshape(2, 3) / 7, "b": jnp.linspace(-1, 1, 3)}
    if name == "split_real_and_imaginary":
        params["b"] *= 1 + 1j
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    tx = PLACES[place](WRAPPERS[name][0])
    state, history, step = tx.init(params), [params], jax.jit(stepper(tx))
    for call in range(CALLS):
        grads = jax.tree.map(jnp.cos, getattr(params, "fast", params))
        if (name, call) == ("apply_if_finite", 5):
            grads["a"] *= jnp.nan
        params, state = step(params, state, grads)
        history.append(params)
    return state, history


def distance(state, history, calls):
    """From the float64 average of the real weights, over the leaves that are averaged."""
    average = ema_params(state, history[-1], check_order=False)
    stored = str(ema_params(state, check_order=False))
    worst = 0
    for (path, leaf), *past in zip(
        jax.tree.leaves_with_path(average), *map(jax.tree.leaves, history), strict=True
    ):
        if f"'{path[-1].key}': MaskedNode" not in stored:
            for part in (np.real, np.imag):
                real = [part(past[call + 1]) for call in calls]
                true = float64_average(part(past[0]), real, [0.5] * len(real))[-1]
                worst = max(worst, abs(part(leaf) - true).max())
    return worst


@pytest.mark.parametrize(("name", "place", "outcome"), list(manual()))
def test_a_wrapper(name, place, outcome):
    if name in ("selective_transform", "monitor", "galore"):
        needs("optax", "0.2.7")
    calls = WRAPPERS[name][1]
    if place != "after":  # A step that is rejected is no step: the average waits too.
        held = {"conditionally_mask": [5, 6, 7], "apply_if_finite": [5]}.get(name, [])
        calls = [call for call in calls if call not in held]
    if outcome == "Refused":
        with pytest.raises(ValueError, match="(Put it (outside|inside|last)|Use optax.MultiSteps)"):
            state, history = run(name, place)
            ema_params(state, history[-1])
    else:
        state, history = run(name, place)
        assert outcome == "Right"
        ema_params(state, history[-1])
        assert distance(state, history, calls) < 1e-5


def climb(tx, calls, params=0.0):
    """SGD at a rate of 1 would move each weight up by 1 a call."""
    params = jax.tree.map(jnp.float32, params)
    state, step = tx.init(params), jax.jit(stepper(tx))
    for _ in range(calls):
        params, state = step(params, state, jax.tree.map(lambda x: -jnp.ones_like(x), params))
    return state, params


def test_the_chains_that_the_refusals_give_are_right():
    sgd, accumulate = optax.sgd(0.25), optax.apply_every(4)
    with pytest.raises(ValueError, match=r"MultiSteps\(.*use_grad_mean=False.*every=k"):
        ema_params(climb(optax.chain(accumulate, sgd, ema()), 8)[0])
    inside = optax.MultiSteps(optax.chain(sgd, ema()), 4, use_grad_mean=False)
    assert ema_params(climb(inside, 8)[0]) == 1.25
    strided = climb(optax.chain(accumulate, sgd, ema(0.5**0.25, every=4)), 8)[0]
    assert ema_params(strided, check_order=False) == pytest.approx(1.25)
    sam = contrib.sam(optax.chain(optax.sgd(1.0), ema()), optax.sgd(0.1), sync_period=2)
    assert ema_params(climb(sam, 4)[0]) == pytest.approx(1.25)


def test_opaque_sam_takes_one_true_step_a_call():
    sam = contrib.sam(optax.sgd(1.0), optax.sgd(0.1), opaque_mode=True)
    tx, w = optax.chain(optax.with_extra_args_support(sam), ema()), jnp.zeros(())
    state = tx.update(w - 1, tx.init(w), w, grad_fn=lambda w, _: -jnp.ones(()))[1]
    assert ema_params(state) == 0.5


def test_an_average_before_one_that_masks_updates_is_misplaced():
    masked = optax.conditionally_mask(ema(), early)
    state, _ = climb(optax.chain(optax.named_chain(("plain", ema())), masked), 1)
    with pytest.raises(ValueError, match="misplaced"):
        ema_params(state, name="plain")


@pytest.mark.parametrize("optimizer", [optax.sgd(1.0), optax.sgd(1.0, momentum=0.0)])
def test_disjoint_masks_join(optimizer):
    both, rest = optax.chain(optimizer, ema()), {"a": False, "b": True}
    tx = optax.chain(optax.masked(both, PART), optax.masked(both, rest))
    assert ema_params(*climb(tx, 2, {"a": 0, "b": 4})) == {"a": 1.25, "b": 5.25}
    overlapping = optax.chain(optax.masked(both, PART), optax.masked(both, PART))
    with pytest.raises(ValueError, match="misplaced|several"):
        ema_params(*climb(overlapping, 2, {"a": 0, "b": 4}))


@pytest.mark.parametrize("option", [dict(mask=select("a")), dict(dtype=jnp.bfloat16)])
def test_injected_options_name_static_args(option):
    static = ("every", "start_step")
    with pytest.raises((ValueError, TypeError), match="static_args.*'mask', 'dtype'"):
        climb(optax.inject_hyperparams(ema_jax.ema, static)(**option), 1, {"a": 0, "b": 4})
    make = optax.inject_hyperparams(ema_jax.ema, (*static, "mask", "dtype"))
    tx = optax.chain(optax.sgd(1.0), make(0.5, dynamic=False, **option))
    assert ema_params(climb(tx, 2, {"a": 0, "b": 4})[0])["a"] == 1.25
