"""Donating an offloaded average. A failure here aborts, so the steps run in a child process."""

import itertools
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from tests.reference import cpu_mesh, needs, stepper

# Leaves that match a counter, each other or their own average, in shape or only in bytes.
LEAVES = {
    "matrix": ((4, 8), "float32"),
    "flat": ((32,), "float32"),
    "half": ((32,), "bfloat16"),
    "double": ((64,), "bfloat16"),
    "one": ((1,), "float32"),
    "two": ((2,), "bfloat16"),
    "scalar": ((), "float32"),
}
PLACES = {
    "uncommitted": lambda: None,
    "one-device": lambda: NamedSharding(cpu_mesh((1,)), P()),
    "auto": lambda: NamedSharding(cpu_mesh(), P()),
    "explicit": lambda: NamedSharding(cpu_mesh(kind=AxisType.Explicit), P()),
}


def every_way_to_donate(place):
    jax.config.update("jax_num_cpu_devices", 4)
    warnings.simplefilter("ignore")  # Some of what is donated has no use.
    ways = itertools.product([{}, dict(dtype=jnp.bfloat16, every=2)], [(1,), (0, 1)], [1, -1])
    for options, donated, order in ways:
        tx = optax.chain(optax.sgd(1.0, 0.0), ema_jax.ema(0.0, offload=True, **options))
        params = {name: jnp.zeros(*leaf) for name, leaf in LEAVES.items()}
        params = jax.device_put(params, PLACES[place]()) if PLACES[place]() else params
        state = tx.init(params)

        def step(params, state, tx=tx, order=order):
            updates, state = tx.update(jax.tree.map(lambda x: x * 0 - 1, params), state, params)
            return (optax.apply_updates(params, updates), state)[::order]

        def restart(params, state, order=order):
            return (params, ema_jax.set_ema(state, params, step=0))[::order]

        step, restart = (jax.jit(f, donate_argnums=donated) for f in (step, restart))
        for function in (restart, step, step):
            before = state[1].ema_params["matrix"]
            params, state = function(params, state)[::order]
        assert before.is_deleted()
        for name, leaf in state[1].ema_params.items():
            assert leaf.sharding.memory_kind == ("pinned_host" if leaf.ndim else "device")
            assert params[name].sharding.memory_kind == "device"
        for leaf in jax.tree.leaves(jax.jit(ema_jax.ema_params, donate_argnums=0)(state, params)):
            np.testing.assert_array_equal(np.float32(leaf), 2)


def in_a_child(call):
    program = f"import {__name__} as tests; tests.{call}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize("place", PLACES)
def test_any_donation_is_safe(place):
    in_a_child(f"every_way_to_donate({place!r})")


def test_each_donated_buffer_goes_to_a_result_in_its_own_memory():
    """Lowered and not run, so that a failure is no abort. JAX alone would cross the two pairs."""
    needs("jax", "0.10")
    tx, params = ema_jax.ema(offload=True), jnp.ones((4, 8))
    state_first = jax.jit(lambda p, s: stepper(tx)(p, s, p)[::-1], donate_argnums=(0, 1))
    text = state_first.lower(params, tx.init(params)).as_text()
    arguments = re.search(r"@main\((.*?)\) ->", text)[1]
    matrices = [each for each in arguments.split("%arg") if "tensor<4x8xf32>" in each]
    donated_to = {
        "pinned_host" in each: int(re.search(r"tf.aliasing_output = (\d+)", each)[1])
        for each in matrices
    }
    # The results are the step, the rate, the average on the host, and the weights.
    assert donated_to == {True: 2, False: 3}


def donate_without_updating():
    """Programs that hold no operation of ours, with the precautions that the manual gives."""
    jax.config.update("jax_num_cpu_devices", 4)
    tx = optax.chain(optax.sgd(0.5), ema_jax.ema(0.5, dynamic=False, offload=True))
    for where in (jax.devices("cpu")[0], PLACES["one-device"](), PLACES["auto"]()):
        params = jax.device_put(jnp.ones((4, 8)), where)
        state = tx.init(params)
        exported = jax.export.export(jax.jit(lambda p, s: stepper(tx)(p, s, p)))(params, state)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, (state, params))
        for function in (lambda p, s: (p, s), exported.call):
            state_first = jax.jit(
                lambda p, s, function=function: function(p, s)[::-1],
                donate_argnums=(0, 1),
                out_shardings=shardings,
            )
            before = state[1].ema_params
            state, params = state_first(params, state)
            assert before.is_deleted()
        assert state[1].ema_params.sharding.memory_kind == "pinned_host"
        np.testing.assert_array_equal(state[1].ema_params, 0.75)
        np.testing.assert_array_equal(params, 0.5)


@pytest.mark.slow
def test_committed_arrays_and_out_shardings_make_any_program_safe():
    needs("jax", "0.10")
    in_a_child("donate_without_updating()")
