"""Rebuilding from a run's ordinary checkpoints."""

import pickle
import re
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import ema_jax
from ema_jax import checkpoint, presets
from ema_jax.cli import main
from ema_jax.posthoc import Tracker, rebuild, sweep
from ema_jax.schedules import constant, power, start_at, step_weights, uniform
from tests import nnx_models
from tests.posthoc.walk import PATH, STEPS, miss
from tests.reference import float64_average

OWN = constant(0.9)


def record(folder, path=PATH, name=lambda step: step, start=0, age=0):
    """A msgpack checkpoint every 10 steps, with an average from `start` on."""
    averages = [
        path[start],
        *float64_average(path[start], path[start + 1 :], [0.9] * (STEPS - start)),
    ]
    for step in range(0, STEPS + 1, 10):
        state = dict(step=step, params={"w": path[step]}, batch_stats={"mean": path[step]})
        if step >= start:
            count, average = np.int32(step - start + age), {"w": averages[step - start]}
            state["opt_state"] = ema_jax.ParamsEmaState(count, np.float32(0.1), average)
        (folder / f"checkpoint_{name(step)}").write_bytes(serialization.to_bytes(state))
    return folder


@pytest.mark.parametrize("target", [power(0.2), start_at(80, uniform()), constant(0.98)])
@pytest.mark.parametrize("start", [0, 45])
def test_the_stored_average_helps(tmp_path, target, start):
    record(tmp_path, start=start)
    raw, both = rebuild(tmp_path, target), rebuild(tmp_path, target, tracked=OWN)
    for result in (raw, both):
        assert result.error / 2 < miss(result.params["params"], target) < result.error * 1.1
    assert miss(both.params["params"], target) < miss(raw.params["params"], target) / 2
    chex.assert_trees_all_close(both.params["batch_stats"], raw.params["batch_stats"], atol=1e-9)


def test_the_error_is_honest_when_the_weights_rattle(tmp_path):
    path = PATH / 10 + np.random.default_rng(1).normal(size=PATH.shape)
    target = start_at(80, uniform())
    with pytest.warns(UserWarning, match="out of the snapshots' reach"):
        params, error = rebuild(record(tmp_path, path), target, item="params")
    true = step_weights(target, STEPS) @ path
    actual = np.linalg.norm(params["w"] - true) / np.linalg.norm(true - path[-1])
    assert actual > 0.25
    assert error == pytest.approx(actual, rel=0.25)


def test_names_that_count_epochs_and_a_wrong_schedule(tmp_path):
    record(tmp_path, name=lambda step: step // 10)
    params, _ = rebuild(tmp_path, constant(0.97), item="params", tracked=OWN)
    assert miss(params, constant(0.97)) < 0.03
    assert miss(rebuild(tmp_path, power(0.2), item="params").params, power(0.2)) < 0.1
    with pytest.raises(ValueError, match="last used a decay of 0.9, but"):
        rebuild(tmp_path, 0.97, tracked=constant(0.99))


def test_epochs_with_no_step_warn(tmp_path):
    for epoch in (1, 2):
        checkpoint.save(tmp_path / f"epoch_{epoch}.safetensors", PATH[epoch])
    with pytest.warns(UserWarning, match="named by its epoch"):
        rebuild(tmp_path, constant(0))
    with pytest.raises(ValueError, match="no average. Drop `tracked`"):
        rebuild(tmp_path, constant(0), tracked=OWN)


@pytest.mark.parametrize("start", [45, 145])
def test_an_average_that_joined_its_schedule_half_way(tmp_path, start):
    record(tmp_path, start=start, age=start)
    params, error = rebuild(tmp_path, constant(0.98), item="params", tracked=OWN)
    assert miss(params, constant(0.98)) < 1.1 * error


def test_named_averages_in_orbax_and_the_command(tmp_path):
    fast, slow = ema_jax.ema(0.5), ema_jax.ema(power(0.2))
    tx = optax.named_chain(("sgd", optax.sgd(0.1)), ("fast", fast), ("slow", slow))
    state = ema_jax.TrainState.create(
        apply_fn=None, params={"w": jnp.ones(2)}, tx=tx, ema_name="slow"
    )
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in range(1, 10):
            state = state.apply_gradients(grads=state.params)
            if step % 3 == 0:
                manager.save(step, args=ocp.args.StandardSave(state))
    tracked = '--tracked={"fast":0.5,"slow":{"name":"power","sigma_rel":0.2}}'
    output = str(tmp_path / "a.safetensors")
    assert main(["rebuild", str(tmp_path / "run"), "--sigma-rel=0.2", tracked, "-o", output]) == 0
    chex.assert_trees_all_equal(checkpoint.load(output), state.ema_params)


@pytest.mark.parametrize("target", [uniform(), constant(0)])
def test_a_nan_snapshot_is_named(tmp_path, target):
    with Tracker(tmp_path, [constant(0)]) as tracker:
        state = tracker.transform.init(jnp.ones(1))
        for value in (1, jnp.nan):
            state = tracker.transform.update(jnp.full(1, value), state, jnp.ones(1))[1]
            tracker.save(state)
    with pytest.raises(ValueError, match="NaN.*step_2"):
        rebuild(tmp_path, target)


def test_a_sweep_keeps_every_metric(tmp_path):
    def evaluate(params):
        return {"size $": abs(params["w"]).mean(), "miss": miss(params, power(0.2))}

    targets = [power(0.25), power(0.2)]
    options = dict(item="params", tracked=OWN)
    result = sweep(record(tmp_path), targets, evaluate, metric="miss", **options)
    _, scores, _, best, step, _ = result
    assert (best, step) == (power(0.2), STEPS)
    expected = [evaluate(rebuild(tmp_path, target, **options).params) for target in targets]
    for name, values in pickle.loads(pickle.dumps(result)).metrics.items():
        np.testing.assert_allclose(values, [each[name] for each in expected])
    np.testing.assert_array_equal(scores, result.metrics["miss"])
    panels = result.plot().figure.axes
    assert [ax.get_ylabel() for ax in panels] == ["miss", "size $"]
    assert sorted(panels[1].lines[0].get_ydata()) == sorted(result.metrics["size $"])
    with pytest.raises(ValueError, match=r"\['size \$', 'miss'\].*`metric=`"):
        sweep(tmp_path, targets, evaluate, **options)


def test_like_may_be_a_whole_nnx_model(tmp_path):
    model = nnx_models.Model()
    with Tracker(tmp_path) as tracker:
        optimizer = nnx.Optimizer(
            model, optax.chain(optax.sgd(0.1), tracker.transform), wrt=nnx.Param
        )
        for _ in range(2):
            nnx_models.train_step(model, optimizer)
        tracker.save(optimizer.opt_state)
    expected = nnx.state(ema_jax.nnx.ema_model(model, optimizer, name="posthoc_1"))
    unstored = "do not hold 'norm/mean', 'norm/var', so the result has those of `like`"
    with pytest.warns(UserWarning, match=unstored):
        rebuilt = rebuild(tmp_path, power(0.1), like=nnx.state(model)).params
    chex.assert_trees_all_equal(rebuilt, expected)
    with pytest.warns(UserWarning, match=unstored):
        assert sweep(tmp_path, [power(0.1)], len, like=nnx.state(model)).scores == len(expected)
    nnx.update(model, rebuild(tmp_path, power(0.1), like=nnx.state(model, nnx.Param)).params)
    chex.assert_trees_all_equal(nnx.state(model), expected)


FOREIGN = {
    "diffusers": presets.diffusers(0.999, use_ema_warmup=True),
    "ema_pytorch": presets.ema_pytorch(0.999),
    "haiku": presets.haiku(0.999),
    "haiku from zero": presets.haiku(0.999, zero_debias=False),
    "kauldron": presets.kauldron(0.999),
    "kauldron flat": presets.kauldron(0.999, debias=False),
    "keras": presets.keras(0.999),
    "keras_callback": presets.keras_callback(0.999),
    "prototype": presets.prototype(0.999),
    "tf_ema": presets.tf_ema(0.999, num_updates=True),
    "tfa_moving_average": presets.tfa_moving_average(0.999, start_step=500),
    "tfa_swa": presets.tfa_swa(),
    "timm": presets.timm(0.999, update_after_step=1000),
    "torch_averaged_model": presets.torch_averaged_model(0.999),
}


def record_foreign(folder, tx):
    """4,000 steps that fall towards an optimum and then wander. Gives the error of a rebuild."""
    rng = np.random.default_rng(0)
    start, optimum = rng.normal(size=(2, 200))
    walk = rng.normal(0, 0.002, (4001, 200)).cumsum(0)
    path = np.float32(optimum + (start - optimum) * np.exp(-np.arange(4001) / 300)[:, None] + walk)

    def step(state, pair):
        state = tx.update(pair[1] - pair[0], state, pair[0])[1]
        return state, ema_jax.ema_params(state)

    _, averages = jax.lax.scan(step, tx.init(path[0]), (path[:-1], path[1:]))
    for done in range(250, 4001, 250):
        tree = dict(step=done, params={"w": path[done]}, ema={"w": np.asarray(averages[done - 1])})
        (folder / f"step_{done}").write_bytes(serialization.to_bytes(tree))
    true = step_weights(0.995, 4000) @ path
    return lambda params: np.linalg.norm(params["w"] - true) / np.linalg.norm(path[-1] - true)


def test_every_preset_is_tried():
    assert {name.split()[0] for name in FOREIGN} == set(presets.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOREIGN)
def test_the_error_covers_how_a_foreign_average_began(tmp_path, name):
    error_of = record_foreign(tmp_path, FOREIGN[name])
    with pytest.raises(ValueError, match="whole schedule"):
        rebuild(tmp_path, 0.995, tracked=0.999)
    with warnings.catch_warnings(action="ignore"):
        params, error = rebuild(tmp_path, 0.995, tracked=FOREIGN[name], max_error=1e9)
    assert error_of(params) < 2 * error


def test_a_bare_decay_is_refused_with_the_flag_for_kauldrons_schedule(tmp_path, capsys):
    error_of = record_foreign(tmp_path, FOREIGN["kauldron"])
    command = ["rebuild", str(tmp_path), "--decay=0.995", "-o", str(tmp_path / "out")]
    assert main([*command, "--tracked=ema=0.999"]) == main([*command, "--tracked=0.999"]) == 1
    flat, kauldrons = re.findall("--tracked '(.*?)'", capsys.readouterr().err)[-2:]
    assert main([*command, f"--tracked={flat}"]) == 1
    assert "contradict `tracked`" in capsys.readouterr().err
    assert main([*command, f"--tracked={kauldrons}"]) == 0
    assert error_of(checkpoint.load(tmp_path / "out")) < 0.05


def test_under_multi_steps_the_average_counts_the_steps(tmp_path):
    """The run's own counter, and so the names, count four mini-steps for each."""
    (tmp_path / "run").mkdir()
    for file in record(tmp_path).glob("checkpoint_*"):
        state = serialization.msgpack_restore(file.read_bytes())
        state["step"] *= 4
        (tmp_path / f"run/checkpoint_{state['step']}").write_bytes(serialization.to_bytes(state))
    params, _ = rebuild(tmp_path / "run", constant(0.97), item="params", tracked=OWN)
    assert miss(params, constant(0.97)) < 0.03

    state["step"] = 5 * STEPS
    state["opt_state"]["ema_step"] = np.int32(1)
    (tmp_path / f"run/checkpoint_{5 * STEPS}").write_bytes(serialization.to_bytes(state))
    with pytest.raises(ValueError, match="was restarted"):
        rebuild(tmp_path / "run", constant(0.97), item="params", tracked=OWN)


def test_adapters_with_other_scales_are_refused(tmp_path):
    for step in (1, 2):
        adapter = {"q.lora_up.weight": np.ones(1), "q.alpha": np.float32(step)}
        checkpoint.save(tmp_path / f"step_{step}.safetensors", adapter)
    with pytest.raises(ValueError, match="scale 'q.alpha' is 1.0 in .* but 2.0"):
        rebuild(tmp_path, uniform())


def test_a_repeated_tracked_must_name_each_average(tmp_path, capsys):
    own = '--tracked={"name": "constant", "decay": 0.9}'
    command = ["rebuild", str(record(tmp_path)), "--sigma-rel=0.2"]
    assert main([*command, "--tracked=other=0.5", own, "-o", str(tmp_path / "out")]) == 1
    assert "--tracked is repeated" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
