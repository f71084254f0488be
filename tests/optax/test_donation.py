"""Donating an offloaded average. A failure here aborts, so the cases run in a child process."""

import itertools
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
from tests.reference import cpu_mesh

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


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize("place", PLACES)
def test_any_donation_is_safe(place):
    program = f"import {__name__} as tests; tests.every_way_to_donate({place!r})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
