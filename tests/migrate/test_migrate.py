import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from ema_jax import ema, ema_params, migrate, posthoc, select, shard_over
from ema_jax._migrate import carry
from tests import nnx_models
from tests.checkpoints import restored
from tests.models import make_state, trained
from tests.reference import cpu_mesh, float64_average, needs, small_params, train, warm_decays

CLIP, ADAM = optax.clip(0.5), optax.adamw(optax.cosine_decay_schedule(0.1, 20))
OLD = optax.chain(CLIP, ADAM)


def begun(tx, params=None, steps=3):
    history, state = train(tx, small_params() if params is None else params, steps)
    return state, history[-1]


@pytest.mark.parametrize("how", ["typed", "orbax", "msgpack"])
@pytest.mark.parametrize(
    ("old", "new", "stride"),
    [
        (OLD, optax.chain(CLIP, ADAM, ema(0.9)), 1),
        (OLD, optax.chain(OLD, ema(0.9)), 1),
        (OLD, optax.named_chain(("z", CLIP), ("y", ADAM), ("x", ema(0.9))), 1),
        (optax.named_chain(("z", ADAM), ("y", optax.trace(0.5))), None, 1),
        (optax.sgd(0.1), None, 1),
        (optax.MultiSteps(OLD, 2), optax.MultiSteps(optax.chain(OLD, ema(0.9)), 2), 2),
        (optax.inject_hyperparams(optax.adam)(0.1), None, 1),
        (
            optax.multi_transform({"p": ADAM, "q": optax.adafactor(0.1)}, {"a": "p", "b": "q"}),
            None,
            1,
        ),
    ],
)
@pytest.mark.slow
def test_adding_an_average_leaves_training_as_it_was(tmp_path, old, new, stride, how):
    new = new or optax.chain(old, ema(0.9))
    state, params = begun(old)
    migrated = migrate(restored(state, how, tmp_path), new, params, step=0)
    chex.assert_trees_all_equal_structs(migrated, new.init(params))
    history, after = train(new, params, 5, migrated)
    chex.assert_trees_all_equal(history, train(old, params, 5, state)[0], strict=True)
    real = [each["a"] for each in history[::stride]]
    expected = float64_average(params["a"], real, warm_decays(0.9, len(real)))[-1]
    np.testing.assert_allclose(ema_params(after)["a"], expected, atol=1e-6)


def test_the_moments_are_not_copied_and_removing_gives_the_old_state():
    state, params = begun(OLD)
    with_average = migrate(state, optax.chain(OLD, ema()), params, step=0)
    without = migrate(with_average, OLD, params)
    chex.assert_trees_all_equal_structs(without, state)
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (without, state)), strict=True))


def test_no_moments_are_made_on_the_way():
    def init(params):
        assert isinstance(params["a"], jax.core.Tracer)
        return ADAM.init(params)

    state, params = begun(ADAM)
    tx = optax.chain(optax.GradientTransformation(init, ADAM.update), ema())
    old = train_state.TrainState(3, None, params, ADAM, state)
    assert (
        ema_jax.TrainState.from_state(old, tx, step=0).opt_state[0][0].mu["a"] is state[0].mu["a"]
    )


def test_the_step_places_a_new_schedule():
    state, params = begun(OLD)
    tx = optax.chain(OLD, ema(0.5, dynamic=False, start_step=4))
    history, after = train(tx, params, 2, migrate(state, tx, params, step=3))
    chex.assert_trees_all_close(ema_params(after), optax.incremental_update(*history, 0.5))
    with pytest.raises(ValueError, match="pass `step`"):
        migrate(state, tx, params)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["typed", "orbax"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(dtype=jnp.bfloat16),
        dict(compensated=True, skip_nonfinite=True),
        dict(offload=True),
        dict(mask=select("b")),
    ],
)
def test_changing_options_keeps_values_and_count(tmp_path, options, how):
    state, params = begun(optax.chain(OLD, ema(mask=select("a"))))
    tx = optax.chain(OLD, ema(**options))
    migrated = migrate(restored(state, how, tmp_path), tx, params)
    assert jax.tree.map(jax.typeof, migrated) == jax.tree.map(jax.typeof, tx.init(params))
    expected = {"a": params["a"] if "mask" in options else ema_params(state)["a"], "b": params["b"]}
    expected = optax.tree_utils.tree_cast(
        optax.tree_utils.tree_cast(expected, options.get("dtype")), jnp.float32
    )
    chex.assert_trees_all_equal(ema_params(migrated, params), expected)
    assert train(tx, params, 1, migrated)[1][1].ema_step == 4


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (dict(mask=select("a")), {}),
        ({}, dict(mask=select("a"))),
        (dict(dtype=jnp.bfloat16), {}),
        ({}, dict(dtype=jnp.float16)),
        ({}, dict(compensated=True)),
    ],
)
def test_a_step_with_other_options_points_to_migrate(old, new):
    with pytest.raises(ValueError, match="ema_jax.migrate"):
        train(ema(**new), small_params(), 1, ema(**old).init(small_params()))


def test_a_residual_survives_and_is_folded_into_a_wider_average():
    tx, params = ema(0.5, dynamic=False, compensated=True), jnp.ones(2)
    state = tx.init(params)._replace(ema_residual=jnp.full(2, 2.0**-30))
    assert (migrate(state, ema(compensated=True, offload=True), params).ema_residual != 0).all()
    needs("jax", "0.8")
    with jax.enable_x64():
        assert (migrate(state, ema(dtype=jnp.float64), params).ema_params == 1 + 2.0**-30).all()


def test_a_second_average_and_a_tracker(tmp_path):
    state, params = begun(optax.chain(OLD, ema(0.9)))
    tracker = posthoc.Tracker(tmp_path)
    tx = optax.named_chain(
        ("opt", OLD), ("t", tracker.transform), ("fast", ema(0.9)), ("slow", ema(0.99))
    )
    migrated = migrate(state, tx, params, step=3)
    chex.assert_trees_all_equal(migrated["fast"], state[1])
    chex.assert_trees_all_equal(migrated["slow"].ema_params, params)
    assert (migrated["slow"].ema_step, migrated["t"]["posthoc_0"].ema_step) == (3, 0)
    history, later = train(tx, params, 2, migrated)
    tracker.save(later)
    assert posthoc.rebuild(tmp_path, ema_jax.schedules.power(0.1), 2).error == 0

    shorter = optax.named_chain(("opt", OLD), ("slow", ema(0.99)), ("t", tracker.transform))
    kept = migrate(restored(later, "orbax", tmp_path), shorter, history[-1])
    chex.assert_trees_all_equal((kept["slow"], kept["t"]), (later["slow"], later["t"]))


def test_a_renaming_is_refused():
    state, params = begun(optax.named_chain(("opt", OLD), ("a", ema()), ("b", ema())))
    tx = optax.named_chain(("opt", OLD), ("a", ema()), ("c", ema()))
    with pytest.raises(ValueError, match="drop 'b' and start 'c'.*a chain that has neither"):
        migrate(state, tx, params, step=0)
    neither = migrate(state, optax.named_chain(("opt", OLD), ("a", ema())), params)
    assert migrate(neither, tx, params, step=0)["c"].ema_step == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (optax.sgd(0.1, momentum=0.9), "ScaleByAdamState.* at '1/0'.*TraceState"),
        (optax.chain(OLD, optax.trace(0.5)), "nothing more"),
        (optax.adamw(optax.constant_schedule(0.1), mu_dtype=jnp.bfloat16), "mu/a.*bfloat16"),
    ],
)
def test_another_optimizer_is_named(other, message):
    state, params = begun(OLD)
    with pytest.raises(ValueError, match=message):
        migrate(state, optax.chain(other, ema()), params, step=0)


def test_states_that_cannot_be_told_apart(tmp_path):
    first, second = optax.trace(0.5), optax.trace(0.9)
    state, params = begun(optax.named_chain(("z", first), ("y", second)))
    with pytest.raises(ValueError, match="order is lost"):
        migrate(restored(state, "orbax", tmp_path), optax.chain(first, second), params)


def test_jit_is_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda *run: migrate(run[0], OLD, run[1]))(*begun(OLD))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("how", ["typed", "msgpack"])
def test_onto_a_mesh(tmp_path, kind, how):
    state, params = begun(optax.chain(OLD, ema()))
    mesh = cpu_mesh((2, 2), ("data", "model"), kind)
    placed = jax.device_put(params, NamedSharding(mesh, P("model")))
    tx = optax.chain(OLD, ema(sharding=shard_over(mesh, "data")))
    migrated = migrate(restored(state, how, tmp_path), tx, placed)
    chex.assert_trees_all_equal(*jax.device_get((migrated, state)))
    assert optax.tree_utils.tree_get(migrated, "mu")["a"].sharding == placed["a"].sharding
    assert ema_params(migrated)["a"].addressable_shards[0].data.shape == (2,)
    after = train(tx, placed, 2, migrated)[1]
    expected = train(optax.chain(OLD, ema()), params, 2, state)[1]
    chex.assert_trees_all_close(*jax.device_get((after, expected)), atol=1e-6)


def test_from_flaxs_state_with_statistics_of_its_own():
    class Own(train_state.TrainState):
        batch_stats: dict

    ours = trained(make_state(optax.chain(OLD, ema())), 2)
    old = Own(
        2, ours.apply_fn, ours.params, OLD, ours.opt_state[0], ours.collections["batch_stats"]
    )
    state = ema_jax.TrainState.from_state(old, ours.tx, step=0)
    chex.assert_trees_all_equal(state.ema_variables, ours.variables)
    chex.assert_trees_all_equal(trained(state, 2).variables, trained(ours, 2).variables)
    assert state.step == 2


def test_from_our_state_follows_the_same_average():
    old = trained(make_state(optax.chain(OLD, ema())), 2)
    tx = optax.named_chain(("opt", OLD), ("first", ema()), ("second", ema(0.5)))
    state = ema_jax.TrainState.from_state(old, tx, step=0)
    chex.assert_trees_all_equal(trained(state, 2).ema_variables, trained(old, 2).ema_variables)
    other = ema_jax.TrainState.from_state(old, tx, step=0, ema_name="second")
    chex.assert_trees_all_equal(other.ema_variables, old.variables)


def test_an_nnx_optimizer():
    model, twin = nnx_models.Model(), nnx_models.Model()
    optimizer, plain = (nnx.Optimizer(each, OLD, wrt=nnx.Param) for each in (model, twin))
    for tx in (
        optax.chain(OLD, ema()),
        optax.named_chain(("opt", OLD), ("a", ema(compensated=True)), ("b", ema(0.5))),
        OLD,
    ):
        nnx_models.train_step(model, optimizer)
        nnx_models.train_step(twin, plain)
        had = ema_jax.has_ema(optimizer.opt_state)
        expected = nnx_models.values(ema_jax.nnx.ema_model(model, optimizer) if had else model)
        optimizer = ema_jax.nnx.migrate(model, optimizer, tx, step=0)
        if tx is not OLD:
            averaged = ema_jax.nnx.ema_model(model, optimizer)
            chex.assert_trees_all_equal(nnx_models.values(averaged), expected)
    assert type(optimizer) is nnx.Optimizer
    chex.assert_trees_all_equal(nnx.state((model, optimizer)), nnx.state((twin, plain)))


@pytest.mark.parametrize("how", ["typed", "msgpack"])
def test_a_layer_whose_one_weight_is_called_value(tmp_path, how):
    state, params = begun(OLD, {"critic": {"value": jnp.ones(3)}})
    migrated = migrate(restored(state, how, tmp_path), optax.chain(OLD, ema()), params, step=0)
    chex.assert_trees_all_equal(migrated[0], state)


def test_the_work_on_uncommitted_leaves_is_linear(monkeypatch):
    looks = []
    is_committed = carry.is_committed
    monkeypatch.setattr(carry, "is_committed", lambda leaf: looks.append(1) or is_committed(leaf))
    params = {f"w{index}": jnp.ones(2) for index in range(100)}
    migrate(ADAM.init(params), ADAM, params)
    assert 100 <= len(looks) < 1000  # Looking through all weights for each moment takes 20,000.
