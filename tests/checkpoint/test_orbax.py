import re
import shutil

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import train_state

import ema_jax
from ema_jax import checkpoint, ema, select
from ema_jax.checkpoint import load_ema
from ema_jax.cli import main
from tests import nnx_models
from tests.checkpoints import on_mesh, saved
from tests.models import make_state, trained
from tests.reference import needs, small_params, train


@pytest.mark.parametrize("library", ["orbax", "flax"])
def test_the_whole_state_round_trips_onto_another_mesh(tmp_path, library):
    options = dict(mask=select(exclude="*/bias"), compensated=True, skip_nonfinite=True)
    tx = optax.named_chain(("sgd", ema_jax.momentum.sgd(0.1, 0.9)), ("ema", ema(**options)))
    state, like = trained(on_mesh(make_state(tx), 4), 2), on_mesh(make_state(tx), 2)
    if library == "orbax":
        restored = ocp.StandardCheckpointer().restore(saved(tmp_path / "c", state), like)
    else:
        restored = on_mesh(serialization.from_bytes(like, serialization.to_bytes(state)), 2)
    chex.assert_trees_all_equal(*jax.device_get((restored, state)))
    assert len(restored.ema_params["Dense_0"]["kernel"].sharding.device_set) == 2
    chex.assert_trees_all_close(
        *jax.device_get((trained(restored, 1), trained(state, 1))), atol=1e-5
    )


def test_load_ema_from_a_managers_folder_reads_no_moment(tmp_path):
    tx = optax.chain(optax.adam(0.1), ema(mask=select(exclude="Dense_1")))
    state = trained(make_state(tx), 2)
    # Without OCDBT each array has a folder, so what must stay unread can be emptied.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    with ocp.CheckpointManager(tmp_path, item_handlers=handler) as manager:
        manager.save(9, args=ocp.args.PyTreeSave(make_state(tx)))
        manager.save(10, args=ocp.args.PyTreeSave(state))
    moments = list(tmp_path.glob("10/default/opt_state.0.0.[mn]u.*/[0-9]*"))
    assert len(moments) == 12
    for chunk in moments:
        chunk.write_bytes(b"unreadable")
    chex.assert_trees_all_equal(load_ema(tmp_path), state.ema_params)
    chex.assert_trees_all_equal(load_ema(tmp_path / "10", collections=True), state.ema_variables)
    like = on_mesh(optax.tree_utils.tree_cast(make_state(tx).params, jnp.bfloat16), 2)
    loaded = load_ema(tmp_path / "10" / "default", like)
    chex.assert_trees_all_equal(
        jax.device_get(loaded),
        optax.tree_utils.tree_cast(state.ema_params, jnp.bfloat16),
        strict=True,
    )
    assert loaded["Dense_0"]["kernel"].sharding == like["Dense_0"]["kernel"].sharding


def test_load_ema_from_a_bare_optimizer_state(tmp_path, capsys):
    params = {**small_params(), "box": nn.Partitioned(jnp.ones(2), (None,)), "value": jnp.ones(1)}
    tx = optax.named_chain(
        ("sgd", optax.sgd(0.1)),
        ("all", ema()),
        ("part", optax.masked(ema(0.5), lambda p: {k: k != "b" for k in p})),
    )
    history, opt_state = train(tx, params, 3)
    path = saved(tmp_path / "c", opt_state)
    with pytest.warns(UserWarning, match="masked 'b/c'") as caught:
        for name in ("all", "part"):
            expected = ema_jax.ema_params(opt_state, history[-1], name=name)
            chex.assert_trees_all_equal(load_ema(path, history[-1], name=name), expected)
    assert sum("masked" in str(warning.message) for warning in caught) == 1
    chex.assert_trees_all_equal(
        load_ema(path, name="all"), nn.unbox(ema_jax.ema_params(opt_state, name="all"))
    )
    assert jax.tree.leaves(load_ema(path, name="part")["b"]) == []
    with pytest.raises(ValueError, match="'b/c'.*masked"):
        load_ema(path, jax.eval_shape(lambda: params), name="part")
    with pytest.raises(ValueError, match="'all', 'part'"):
        load_ema(path)
    assert main(["inspect", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "the average 'part/inner_state/ema_params', at step 3" in printed
    assert re.search("part/inner_state/ema_params +average +averaged +3 +44 ", printed)


def test_masked_leaves_come_from_the_item_beside(tmp_path):
    state = trained(make_state(optax.chain(optax.sgd(0.1), ema(mask=select("Dense_0")))), 2)
    items = {key: ocp.args.StandardSave(getattr(state, key)) for key in ("params", "opt_state")}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(2, args=ocp.args.Composite(**items))
    for like in (None, make_state().params):
        for path in (tmp_path, tmp_path / "2" / "opt_state"):
            chex.assert_trees_all_equal(load_ema(path, like), state.ema_params)


@pytest.mark.parametrize("make", [nnx.Optimizer, ema_jax.nnx.Optimizer])
def test_load_a_whole_nnx_model(tmp_path, make):
    model = nnx_models.Model()
    optimizer = make(model, nnx_models.sgd_ema(), wrt=nnx.Param)
    nnx_models.train_step(model, optimizer)
    path = saved(tmp_path / "c", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    fresh = nnx_models.Model()
    nnx.update(fresh, load_ema(path, nnx.state(fresh), collections=True))
    chex.assert_trees_all_equal(*map(nnx.state, (fresh, ema_jax.nnx.ema_model(model, optimizer))))


def test_load_ema_from_nnx(tmp_path):
    needs("flax", "0.12.7")
    model = nnx_models.Model()
    optimizer = nnx.Optimizer(model, nnx_models.sgd_ema(mask=select("first")), wrt=nnx.Param)
    nnx_models.train_step(model, optimizer)
    path = saved(tmp_path / "c", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    expected = nnx.state(ema_jax.nnx.ema_model(model, optimizer), nnx.Param)
    chex.assert_trees_all_equal(load_ema(path, nnx.state(model, nnx.Param)), expected)
    np.testing.assert_array_equal(load_ema(path)["first"]["kernel"], expected["first"]["kernel"])


def test_a_misplaced_average_in_nnx_is_refused(tmp_path):
    optimizer = nnx.Optimizer(
        nnx_models.Model(), optax.chain(ema(), optax.adam(0.1)), wrt=nnx.Param
    )
    with pytest.raises(ValueError, match="misplaced"):
        load_ema(saved(tmp_path / "c", nnx.state(optimizer)))


def test_statistics_that_may_follow_another_average_are_refused(tmp_path):
    tx = optax.named_chain(("sgd", optax.sgd(0.1)), ("fast", ema(0.5)), ("slow", ema()))
    path = saved(tmp_path / "c", trained(make_state(tx, ema_name="fast"), 1))
    with pytest.raises(ValueError, match="may be 'fast', not 'slow'.*recompute_batch_stats"):
        load_ema(path, name="slow", collections=True)


def test_the_variables_of_a_state_with_statistics_of_its_own(tmp_path):
    class Own(train_state.TrainState):
        batch_stats: dict

    state = trained(make_state(ema_collections=()), 2)
    own = Own(2, None, state.params, None, state.opt_state, state.collections["batch_stats"])
    loaded = load_ema(saved(tmp_path / "c", own), collections=True)
    chex.assert_trees_all_equal(loaded, state.ema_variables)


@pytest.mark.parametrize("make", [nnx.Optimizer, ema_jax.nnx.Optimizer])
def test_the_variables_of_nnxs_pure_dicts(tmp_path, make):
    model, kinds = nnx_models.Model(), (nnx.Param, nnx.BatchStat)
    optimizer = make(model, nnx_models.sgd_ema(), wrt=nnx.Param)
    nnx_models.train_step(model, optimizer)
    states = {"model": nnx.state(model, kinds), "optimizer": nnx.state(optimizer)}
    path = saved(tmp_path / "c", {key: nnx.to_pure_dict(x) for key, x in states.items()})
    expected = nnx_models.values(ema_jax.nnx.ema_model(model, optimizer))
    chex.assert_trees_all_equal(load_ema(path, collections=True), expected)


def test_a_run_saved_without_an_average_gains_one(tmp_path):
    adam, params = optax.adam(0.1), make_state().params
    old = train_state.TrainState.create(apply_fn=None, params=params, tx=adam)
    path = saved(tmp_path / "c", old.apply_gradients(grads=params))
    with pytest.raises(ValueError, match="no average"):
        load_ema(path)

    old = ocp.StandardCheckpointer().restore(path, old)
    tx = optax.chain(adam, ema())
    state = ema_jax.TrainState.create(apply_fn=None, params=old.params, tx=tx)
    state = state.replace(step=old.step, opt_state=(old.opt_state, state.opt_state[1]))
    state = state.apply_gradients(grads=params)
    chex.assert_trees_all_equal(state.params, old.apply_gradients(grads=params).params)
    expected = optax.incremental_update(state.params, old.params, 0.9)
    chex.assert_trees_all_close(state.ema_params, expected, atol=1e-6)


def test_bad_checkpoints(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        load_ema(tmp_path / "missing")
    with pytest.raises(ValueError, match="no Orbax checkpoint"):
        load_ema(tmp_path)
    misplaced = saved(tmp_path / "a", optax.chain(ema(), optax.sgd(0.1)).init(jnp.ones(2)))
    with pytest.raises(ValueError, match="misplaced"):
        load_ema(misplaced)
    np.testing.assert_array_equal(load_ema(misplaced, check_order=False), np.ones(2))
    with pytest.raises(ValueError, match="no ema_jax.TrainState"):
        load_ema(misplaced, check_order=False, collections=True)
    shutil.rmtree(misplaced / "ocdbt.process_0")
    (misplaced / "manifest.ocdbt").write_bytes(b"")
    with pytest.raises(ValueError, match="Orbax cannot read"):
        load_ema(misplaced, check_order=False)


def test_a_path_that_was_saved_anew_is_read_anew(tmp_path):
    def save(name, value):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, {"w": np.full(2, value, "f4")}, force=True)
        return tmp_path / name

    seen = []

    def evaluate(_):  # The soup's input stays open meanwhile, and so does tensorstore's cache.
        seen.extend(checkpoint.load(save("latest", value))["w"][0] for value in (1, 2, 3))
        return 0

    checkpoint.soup([save("input", 0)], evaluate)
    assert seen == [1, 2, 3]


def test_naming_an_item_protects_the_other_steps(tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="mine")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step, "f4")}))
    with pytest.raises(ValueError, match="one of the run's checkpoints"):
        checkpoint.write_average(
            tmp_path / "mine_1/default/_METADATA", [tmp_path / "mine_2/default"]
        )


def test_an_item_may_start_with_the_name_that_orbax_gave_the_tree(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave({"a": {"w": np.ones(2)}, "b": np.zeros(1)}))
    for item in ("a", "default/a"):
        chex.assert_trees_all_equal(checkpoint.load(tmp_path / "1", item=item), {"w": np.ones(2)})


def test_a_deleted_array_is_an_error_only_where_it_is_used(tmp_path):
    tree = {"params": {"w": np.ones(2)}, "opt_state": {"mu": {"w": np.zeros(2)}}}
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(tmp_path / "c", tree)
    shutil.rmtree(tmp_path / "c/opt_state.mu.w")
    chex.assert_trees_all_equal(checkpoint.load("c"), tree["params"])
    with pytest.raises(ValueError, match="the array opt_state.mu.w is missing"):
        checkpoint.load("c", item="opt_state")


def test_an_output_names_no_path_of_the_trainers(tmp_path):
    """Orbax writes the path that it saved to into each commit file."""
    items = dict(state=ocp.args.StandardSave({"w": np.ones(2)}), notes=ocp.args.JsonSave({"a": 1}))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, args=ocp.args.Composite(**items))
    marks = [f"{folder}/commit_success.txt" for folder in (".", "state", "notes")]
    for mark in marks:
        (tmp_path / "run/1" / mark).write_text(f"Checkpoint commit was successful to {tmp_path}")
    checkpoint.write_average("out", ["run/1"], format="same")
    for mark in marks:
        assert (tmp_path / "out" / mark).read_text() == "Checkpoint commit was successful"
