"""An offloaded average inside a real train step: derived shardings, vmap and shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from tests.reference import cpu_mesh, float64_average, needs, stepper

STRIDED = [1, 0.81, 1, 0.81]


@pytest.fixture(autouse=True)
def a_cpu_backend_with_host_memory():
    needs("jax", "0.10")


def halving(average=ema_jax.ema, **options):
    """A chain, and its step, which halves the weights."""
    tx = optax.chain(optax.sgd(0.5), average(decay=0.9, dynamic=False, offload=True, **options))
    return tx, lambda params, state: stepper(tx)(params, state, params)


def share_left(decays):
    """The average of a weight that starts at 1 and is halved on each step."""
    return float64_average(1, 0.5 ** np.arange(1, len(decays) + 1), decays)[-1]


def test_shardings_from_eval_shape_are_refused_and_the_manuals_lines_mend_them():
    tx, step = halving(compensated=True)
    replicated = NamedSharding(cpu_mesh(), P())
    params = jax.device_put({"w": jnp.ones((4, 8)), "scale": jnp.ones(())}, replicated)

    def stepped(shardings):
        state = jax.jit(tx.init, out_shardings=shardings)(params)
        return jax.jit(step, out_shardings=(replicated, shardings))(params, state)[1][1]

    shardings = jax.tree.map(lambda _: replicated, jax.eval_shape(tx.init, params))
    with pytest.raises(ValueError, match="'ema_params/w' arrived in device.*with_memory_kind"):
        stepped(shardings)

    def in_its_memory(sharding, leaf_type):
        on_host = leaf_type.memory_space == jax.memory.Space.Host
        return sharding.with_memory_kind("pinned_host") if on_host else sharding

    types = jax.tree.structure(shardings).unflatten(jax.make_jaxpr(tx.init)(params).out_avals)
    state = stepped(jax.tree.map(in_its_memory, shardings, types))
    assert state.ema_params["w"].sharding.memory_kind == "pinned_host"
    assert state.ema_residual["w"].sharding.memory_kind == "pinned_host"
    np.testing.assert_allclose(state.ema_params["w"], 0.95)


@pytest.mark.parametrize("devices", [1, 4])
def test_an_average_that_was_restored_to_the_device_is_refused_and_migrate_places_it(devices):
    tx, step = halving()
    params = jax.device_put(jnp.ones(4), NamedSharding(cpu_mesh((devices,)), P()))
    state = jax.device_put(jax.device_get(tx.init(params)), params.sharding)
    with pytest.raises(ValueError, match="arrived in device memory.*migrate"):
        jax.jit(step)(params, state)
    _, state = jax.jit(step)(params, ema_jax.migrate(state, tx, params))
    assert state[1].ema_params.sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize("options", [{}, dict(compensated=True, skip_nonfinite=True)], ids=str)
def test_a_stride_under_vmap_with_members_out_of_step(options):
    tx, step = halving(every=2, **options)

    @jax.jit
    @jax.vmap
    @jax.vmap
    def average_after_three_steps(first_step):
        params = {"w": jnp.ones(5), "b": jnp.ones(3)}
        state = ema_jax.set_ema(tx.init(params), params, step=first_step)
        for _ in range(3):
            params, state = step(params, state)
        return ema_jax.ema_params(state, params)["w"][0]

    even, odd = share_left(STRIDED[:3]), share_left(STRIDED[1:])
    averages = average_after_three_steps(jnp.array([[0, 1], [0, 0]]))
    np.testing.assert_allclose(averages, [[even, odd], [even, even]], rtol=1e-6)


def test_a_switch_under_vmap():
    tx, step = halving(lambda **options: ema_jax.switch_ema(2, **options), every=2)
    params = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    carry, step = (params, jax.jit(jax.vmap(tx.init))(params)), jax.jit(jax.vmap(step))
    np.testing.assert_allclose(step(*step(*carry))[0], params * share_left(STRIDED[:2]), rtol=1e-6)


def over_mixed_specs(tx, step, rows):
    """The weights, the state and the step, under shard_map with one leaf sharded and two not."""
    mesh, specs = cpu_mesh(), {"a": P(), "sharded": P("data"), "z": P()}
    params = {
        name: jax.device_put(jnp.ones((rows, 1024)), NamedSharding(mesh, spec))
        for name, spec in specs.items()
    }
    state = tx.init(params)
    both = specs, jax.tree.map(lambda leaf: leaf.sharding.spec, state)
    return params, state, jax.jit(jax.shard_map(step, mesh=mesh, in_specs=both, out_specs=both))


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, 4), (dict(every=2, compensated=True), 4), (dict(every=2), 4160)],
    ids=["plain", "strided", "sliced"],
)
def test_under_shard_map_with_mixed_specs(options, rows):
    params, state, step = over_mixed_specs(*halving(**options), rows)
    for _ in range(4):
        params, state = step(params, state)
    expected = share_left(STRIDED if options else [0.9] * 4)
    for leaf in jax.tree.leaves(ema_jax.ema_params(state)):
        assert leaf.sharding.memory_kind == "pinned_host"
        np.testing.assert_allclose(np.unique(np.asarray(leaf)), [expected], rtol=1e-6)


def test_under_shard_map_a_nan_in_one_shard_is_skipped_by_all():
    params, state, step = over_mixed_specs(*halving(every=2, skip_nonfinite=True), rows=4)
    params, state = step(params, state)
    params["sharded"] = params["sharded"].at[3, 0].set(jnp.nan)
    _, state = step(params, state)
    assert state[1].ema_skipped == 1
    for leaf in jax.tree.leaves(ema_jax.ema_params(state)):
        np.testing.assert_array_equal(leaf, 1)
