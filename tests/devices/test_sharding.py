import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from ema_jax import ema, ema_params, shard_over
from tests.reference import collectives, cpu_mesh, needs, stepper, train

KINDS = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
ONE_AXIS, TWO_AXES = ((4,), ("data",)), ((2, 2), ("data", "model"))


def weights():
    shapes = {"kernel": (16, 8), "bias": (8,), "odd": (3, 5), "scalar": ()}
    rng = np.random.default_rng(0)
    return {
        name: jnp.asarray(rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()
    }


def placed(mesh, **specs):
    return {
        k: jax.device_put(x, NamedSharding(mesh, specs.get(k, P()))) for k, x in weights().items()
    }


def sgd_ema(**options):
    return optax.chain(optax.sgd(0.125), ema(0.9, **options))


def run(tx, params, opt_state, steps=4):
    """Steps with donation, and checks that one executable serves all steps."""
    step = jax.jit(lambda p, s: stepper(tx)(p, s, p), donate_argnums=(0, 1))
    compiled = step.lower(params, opt_state).compile()
    for _ in range(steps):
        params, opt_state = compiled(params, opt_state)  # Raises if a placement has changed.
    return params, opt_state, compiled


def on_one_device(steps=4, **options):
    tx = sgd_ema(**options)
    return ema_params(run(tx, weights(), tx.init(weights()), steps)[1])


def assert_same_sharding(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.sharding, b.sharding)


def assert_same_bits(first, second):
    chex.assert_trees_all_equal(*jax.device_get((first, second)))


@KINDS
@pytest.mark.parametrize("jit_init", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, dict(every=2, dtype=jnp.bfloat16), dict(compensated=True, skip_nonfinite=True)],
    ids=["default", "strided-bfloat16", "guarded"],
)
@pytest.mark.parametrize(
    ("axes", "specs"),
    [
        (ONE_AXIS, dict(kernel=P("data"), bias=P("data"))),
        (TWO_AXES, dict(kernel=P("data", "model"), bias=P("model"))),
    ],
    ids=["fsdp", "fsdp-and-tensor"],
)
@pytest.mark.slow
def test_the_average_has_its_weights_sharding(kind, jit_init, options, axes, specs):
    mesh, tx = cpu_mesh(*axes, kind), sgd_ema(**options)
    params = placed(mesh, **specs)
    with jax.set_mesh(mesh):
        opt_state = (jax.jit(tx.init) if jit_init else tx.init)(params)
        assert_same_sharding(ema_params(opt_state), params)
        params, opt_state, compiled = run(tx, params, opt_state)
        assert ema_jax.metrics(opt_state, params)["ema/distance"] > 0
    assert_same_sharding(ema_params(opt_state), placed(mesh, **specs))
    flags = re.findall(r"= \(?(?:\w+\[\](?:, )?)+\)? all-reduce(?:-start)?\(", compiled.as_text())
    assert (
        len(collectives(compiled))
        == len(flags)
        <= mesh.devices.ndim * ("skip_nonfinite" in options)
    )
    assert_same_bits(ema_params(opt_state), on_one_device(**options))


@KINDS
@pytest.mark.parametrize(
    "options",
    [{}, dict(every=2, dtype=jnp.bfloat16), dict(compensated=True, every=2, offload=True)],
    ids=["default", "strided-bfloat16", "offloaded"],
)
@pytest.mark.parametrize(
    ("axes", "specs", "jit_init"),
    [(ONE_AXIS, {}, False), (ONE_AXIS, {}, True), (TWO_AXES, dict(kernel=P("model")), False)],
    ids=["replicated", "jit-init", "tensor"],
)
@pytest.mark.slow
def test_shard_over(kind, options, axes, specs, jit_init):
    if options.get("offload"):
        needs("jax", "0.10")
    mesh = cpu_mesh(*axes, kind)
    tx, params = sgd_ema(sharding=shard_over(mesh, "data"), **options), placed(mesh, **specs)
    with jax.set_mesh(mesh):
        opt_state = (jax.jit(tx.init) if jit_init else tx.init)(params)
        params, opt_state, compiled = run(tx, params, opt_state)
        drop_in = ema_params(opt_state, params)
        restarted = ema_jax.set_ema(opt_state, params, step=0)
    held = {name: x.addressable_shards[0].data.size for name, x in ema_params(opt_state).items()}
    assert held == {"kernel": 32, "bias": 8 // mesh.shape["data"], "odd": 15, "scalar": 1}
    assert collectives(compiled) == []
    assert_same_sharding(params, placed(mesh, **specs))
    assert_same_sharding(drop_in, params)
    assert_same_sharding(restarted, opt_state)
    assert_same_bits(
        drop_in, optax.tree_utils.tree_cast(on_one_device(**options | {"offload": False}), float)
    )


def memory_kinds(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree) if leaf.ndim}


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(
    "options", [{}, dict(every=2, dtype=jnp.bfloat16, mask=ema_jax.select("kernel", "odd"))]
)
def test_offload_through_a_checkpoint(tmp_path, devices, options):
    needs("jax", "0.10")
    tx, params = sgd_ema(offload=True, **options), placed(cpu_mesh((devices,)), kernel=P("data"))
    params, opt_state, _ = run(tx, params, tx.init(params), 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", opt_state)
        checkpointer.wait_until_finished()
        opt_state = checkpointer.restore(tmp_path / "c", tx.init(params))
    params, opt_state, _ = run(tx, params, opt_state, 2)
    assert memory_kinds(ema_params(opt_state)) == {"pinned_host"}
    assert memory_kinds(ema_params(opt_state, params)) == {"device"}
    assert ema_jax.metrics(opt_state, params)["ema/distance"] > 0
    assert_same_bits(ema_params(opt_state), on_one_device(**options))


def test_an_offloaded_average_moves_only_when_due_and_a_leaf_at_a_time():
    tx, params = ema(offload=True, every=8), [jnp.ones(4)] * 3

    def transfers(jaxpr):
        """The moves and barriers outside any branch, and those inside one."""
        outside, inside = [], []
        for equation in jaxpr.eqns:
            if equation.primitive.name == "optimization_barrier":
                outside.append("wait")
            elif equation.primitive.name == "device_put":
                outside.append(re.search("Host|Device", str(equation.params["devices"]))[0])
            for branch in equation.params.get("branches", ()):
                inside += transfers(branch.jaxpr)[0]
            if "jaxpr" in equation.params:
                more = transfers(equation.params["jaxpr"].jaxpr)
                outside, inside = outside + more[0], inside + more[1]
        return outside, inside

    jaxpr = jax.make_jaxpr(tx.update)(params, tx.init(params), params).jaxpr
    assert transfers(jaxpr) == ([], ["Device", "Host", *["wait", "Device", "Host"] * 2])


def test_an_offloaded_state_that_came_back_as_numpy_returns_to_the_host():
    needs("jax", "0.10")
    tx = sgd_ema(offload=True)
    _, opt_state = train(tx, weights(), 1, jax.device_get(tx.init(weights())))
    assert memory_kinds(ema_params(opt_state)) == {"pinned_host"}


def test_bad_input():
    mesh, grid = cpu_mesh(), cpu_mesh(*TWO_AXES)
    with pytest.raises(ValueError, match="no axis 'batch'"):
        shard_over(mesh, "batch")
    with pytest.raises(ValueError, match="'kernel' is already sharded"):
        ema(sharding=shard_over(mesh, "data")).init(placed(mesh, kernel=P("data")))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(ema(sharding=shard_over(grid, "data")).init)(placed(grid))
