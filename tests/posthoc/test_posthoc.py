import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils

import ema_jax
from ema_jax import checkpoint
from ema_jax.cli import main
from ema_jax.posthoc import Tracker, _folder, rebuild, sweep
from ema_jax.schedules import constant, half_life, power, start_at, uniform
from tests.posthoc.walk import STEPS, WALK, miss
from tests.reference import stepper


def first_params():
    return {"w": jnp.zeros(500), "frozen": {"m": jnp.array([0.1, -jnp.inf])}, "out": jnp.ones(2)}


def advance(tracker, carry, walk, saves):
    """Walks with a donating step, and saves at the given steps."""
    step = jax.jit(stepper(tracker.transform), donate_argnums=(0, 1))
    params, state = jax.tree.map(jnp.copy, carry)
    for change in walk:
        updates = {**jax.tree.map(jnp.zeros_like, params), "w": change}
        params, state = step(params, state, updates)
        if int(state["posthoc_0"].ema_step) in saves:
            tracker.save(state)
    return params, state


def start(tracker):
    return first_params(), tracker.transform.init(first_params())


def record(folder, *schedules, **options):
    tracker = Tracker(folder, *schedules, mask=ema_jax.select(exclude="out"), **options)
    tracker.save(start(tracker)[1])
    return advance(tracker, start(tracker), WALK, range(0, STEPS + 1, 20))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, *record(folder)


@pytest.mark.parametrize(
    ("target", "step"),
    [
        (power(0.15), 160),
        (constant(0.995), 160),
        (start_at(120, uniform()), 160),
        (half_life(10), 100),
        (0.97, 140),
    ],
)
def test_a_rebuilt_average_is_as_close_as_it_says(run, target, step):
    params, error = rebuild(run[0], target, step)
    assert miss(params, target, step) == pytest.approx(error, rel=0.15)
    assert error < 0.03
    np.testing.assert_array_equal(params["frozen"]["m"], first_params()["frozen"]["m"])
    assert params["out"] is None


def test_a_tracked_average_comes_back_bit_for_bit_as_a_drop_in(run):
    folder, params, state = run
    for like in (params, optax.tree_utils.tree_cast(params, jnp.bfloat16)):
        expected = ema_jax.ema_params(state, like, name="posthoc_1")
        chex.assert_trees_all_equal(
            rebuild(folder, power(0.1), like=like).params, expected, strict=True
        )


@pytest.mark.parametrize(
    ("schedules", "options", "limit"),
    [
        ([constant(0)], {}, 0.1),
        ([power(0.05), power(0.1)], dict(every=4), 0.03),
        ([power(0.05), power(0.1)], dict(offload=True), 0.01),
        ([power(0.05), power(0.1)], dict(snapshot_dtype=jnp.bfloat16), 0.02),
    ],
)
def test_other_snapshots(tmp_path, schedules, options, limit):
    record(tmp_path, schedules, **options)
    params, _ = rebuild(tmp_path, power(0.25))
    assert params["w"].dtype == np.float32
    assert miss(params, power(0.25)) < limit


def test_snapshots_have_their_dtype_and_a_fit_that_does_not_amplify_its_rounding(tmp_path):
    close = [power(0.1), power(0.1001)]  # Their difference is mostly rounding.
    _, state = record(tmp_path, close, snapshot_dtype=jnp.bfloat16)
    tracked = np.asarray(ema_jax.ema_params(state, name="posthoc_0")["w"])
    saved = rebuild(tmp_path, close[0]).params["w"]
    np.testing.assert_array_equal(saved, tracked.astype(jnp.bfloat16).astype(np.float32))
    assert miss(rebuild(tmp_path, power(0.2)).params, power(0.2)) < 0.05


def test_the_lowest_score_is_best_by_default(run):
    targets = [power(0.2), power(0.15), power(0.1)]
    assert sweep(run[0], targets, lambda p: miss(p, power(0.15))).best == power(0.15)


@pytest.mark.parametrize(("forks", "expected"), [(False, [10, 32_778, 40_000]), (True, [40_000])])
def test_a_run_longer_than_the_trail(tmp_path, forks, expected):
    """The trail holds 32,768 steps, so step 32,778 takes the place of step 10."""
    tracker, w = Tracker(tmp_path, [uniform()]), jnp.ones(1)

    @jax.jit
    def walk(state, steps, change):
        return jax.lax.fori_loop(
            0, steps, lambda _, s: tracker.transform.update(change, s, w)[1], state
        )

    first = walk(tracker.transform.init(w), 10, w)
    tracker.save(first)
    tracker.save(walk(first, 32_768, w))
    assert _folder.saved_steps(_folder.located(tmp_path)) == [10, 32_778]
    tracker.save(walk(first, 39_990, -w if forks else w))
    assert _folder.saved_steps(_folder.located(tmp_path)) == expected


def test_variances_stay_positive_and_other_leaves_are_copied(tmp_path):
    def tree(value, n):
        spike = jnp.array([value], jnp.float32)
        return {"bn": {"mean": spike, "var": spike}, "n": jnp.int32(n), "key": jax.random.key(n)}

    tracker = Tracker(tmp_path)
    state = tracker.transform.init(tree(0.01, 0))
    for n in range(1, 41):
        params = tree(100 if n == 21 else 0.01, n)
        state = tracker.transform.update(jax.tree.map(lambda _: None, params), state, params)[1]
        if n % 10 == 0:
            tracker.save(state)
    rebuilt = rebuild(tmp_path, start_at(27, uniform()), like=params).params
    assert rebuilt["bn"]["mean"] < 0 < rebuilt["bn"]["var"]
    assert (rebuilt["n"], rebuilt["key"]) == (40, jax.random.key(40))


@pytest.mark.parametrize(("max_bytes", "passes"), [(4e9, 1), (2 * 8 * 502, 2)])
def test_sweep(run, monkeypatch, max_bytes, passes):
    reads, read = [], _folder.read_snapshot
    monkeypatch.setattr(_folder, "read_snapshot", lambda *at: reads.append(at) or read(*at))
    targets = [power(0.2), 0.95, power(0.15), constant(0.5)]
    with pytest.warns(UserWarning, match="decay=0.5.* shorter"):
        result = sweep(
            run[0], targets, lambda p: -miss(p, power(0.15)), mode="max", max_bytes=max_bytes
        )
    assert max(map(reads.count, reads)) == passes
    assert (result.best, result.step) == (power(0.15), STEPS)
    alone = rebuild(run[0], power(0.2))
    assert result.scores[0] == pytest.approx(-miss(alone.params, power(0.15)), rel=1e-5)
    assert result.errors[0] == alone.error
    assert sorted(result.plot().lines[0].get_ydata()) == sorted(result.scores)


def test_memory_does_not_grow_with_the_snapshots_and_negligible_ones_stay_unread(tmp_path):
    tracker, w = Tracker(tmp_path, [constant(0)]), jnp.ones(1_000_000)
    state = tracker.transform.init(w)
    for _ in range(12):
        state = tracker.transform.update(w, state, w)[1]
        tracker.save(state)

    def peak(step):
        tracemalloc.start()
        rebuild(tmp_path, uniform(), step)
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(12) < peak(4) + w.nbytes / 2
    (tmp_path / "step_1" / "_METADATA").write_text("unreadable")
    assert rebuild(tmp_path, start_at(6, uniform())).params[0] == 2
    with pytest.raises(ValueError, match="Orbax cannot read .*step_1"):
        rebuild(tmp_path, uniform())


@pytest.mark.parametrize(
    ("fork", "saves", "expected"),
    [
        (60, [60, 80], [20, 40, 60, 80]),  # A plain resume.
        (30, [40], [20, 40]),
        (30, [50], [20, 50]),  # The old snapshot at 40 is earlier, but not an ancestor.
        (30, [80], [20, 80]),  # No step is saved twice, and still the histories differ.
        (0, [70], [70]),
    ],
)
def test_a_rollback_never_mixes_histories(tmp_path, caplog, fork, saves, expected):
    first = Tracker(tmp_path)
    at_fork = advance(first, start(first), WALK[:fork], [20, 40, 60])
    advance(first, at_fork, -WALK[fork:60], [20, 40, 60])
    second = Tracker(tmp_path)
    if fork in saves:
        second.save(at_fork[1])
    advance(second, at_fork, WALK[fork : saves[-1]], saves)
    second.wait()
    assert _folder.saved_steps(tmp_path) == expected
    moved = {20, 40, 60} - {step for step in expected if step <= fork}
    assert {int(path.name[5:]) for path in tmp_path.glob("abandoned/*/step_*")} == moved
    assert ("another history" in caplog.text) == bool(moved)
    for step in expected:
        assert miss(rebuild(tmp_path, power(0.1), step).params, power(0.1), step) < 1e-5


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(("restores", "expected"), [(True, [0, 20, 40, 60]), (False, [0, 10])])
def test_a_restarted_script_saves_at_step_0(tmp_path, shift, restores, expected):
    first = Tracker(tmp_path)
    first.save(start(first)[1])
    carry = advance(first, start(first), WALK[:40], [20, 40])
    with Tracker(tmp_path) as second:
        params = jax.tree.map(lambda x: x + shift, first_params())
        anew = params, second.transform.init(params)
        second.save(anew[1])
        second.wait()
        assert _folder.saved_steps(tmp_path) == [0, 20, 40]
        advance(second, carry if restores else anew, WALK[40:60], [10, 60])
    assert _folder.saved_steps(tmp_path) == expected
    assert (tmp_path / "abandoned").exists() != restores
    assert not (tmp_path / "undecided").exists()
    assert rebuild(tmp_path, power(0.1), 0).params["w"][0] == (0 if restores else shift)


def test_leaving_the_block_raises_a_failed_save(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("a read-only folder")

    with pytest.raises(PermissionError, match="read-only"), Tracker(tmp_path) as tracker:
        tracker.save(start(tracker)[1])
        tracker.wait()
        monkeypatch.setattr(os, "rename", refuse)  # Orbax's last act, in the background.
        advance(tracker, start(tracker), WALK[:1], [1])
    assert _folder.saved_steps(tmp_path) == [0]


PROGRAM = """
import os, signal, sys
import jax.numpy as jnp
from ema_jax.posthoc import Tracker

tracker, w = Tracker(sys.argv[1]), jnp.ones(10_000_000)
state = tracker.transform.init(w)
for _ in range(2):
    state = tracker.transform.update(w, state, w)[1]
    tracker.save(state)
if sys.argv[2] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("end", "status"), [("killed", -signal.SIGKILL), ("exits", 0)])
def test_a_program_that_ends_during_a_save(tmp_path, end, status):
    assert subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, end]).returncode == status
    assert _folder.saved_steps(tmp_path) in ([[1], [1, 2]] if status else [[1, 2]])
    assert (rebuild(tmp_path, power(0.1)).params == 2).all()
    tracker, w = Tracker(tmp_path), jnp.ones(10_000_000)
    state = tracker.transform.init(w)
    for _ in range(2):
        state = tracker.transform.update(w, state, w)[1]
    tracker.save(state)
    assert (rebuild(tmp_path, power(0.1), 2).params == 2).all()


def test_in_a_chain_after_another_average(tmp_path):
    tracker = Tracker(tmp_path)
    tx = optax.named_chain(
        ("sgd", optax.sgd(1.0)), ("ema", ema_jax.ema()), ("t", tracker.transform)
    )
    state = ema_jax.TrainState.create(
        apply_fn=None, params={"w": jnp.ones(1)}, tx=tx, ema_name="ema"
    )
    tracker.save(state.apply_gradients(grads={"w": jnp.ones(1)}))
    assert rebuild(tmp_path, uniform()).params == {"w": 0}


@pytest.mark.parametrize(
    ("flags", "target", "step"),
    [
        ("--sigma-rel 0.15", power(0.15), 160),
        ("--decay 0.99 --flat --step 100", constant(0.99), 100),
        ("--swa 0.25", start_at(120, uniform()), 160),
    ],
)
def test_the_rebuild_command(run, tmp_path, flags, target, step):
    output = tmp_path / "w.safetensors"
    assert main(["rebuild", str(run[0]), "-o", str(output), *flags.split()]) == 0
    assert miss(checkpoint.load(output), target, step) < 0.03


def test_the_inspect_command(run, capsys):
    _folder.located(run[0])
    assert main(["inspect", str(run[0])]) == 0
    printed = capsys.readouterr().out
    assert "power(sigma_rel=0.05), power(sigma_rel=0.1)\n9 steps: 0, 20, 40," in printed
    assert "(all) weights averaged 2 2,008" in " ".join(printed.split())
    assert "mask left out" in printed


def test_bad_input(run, tmp_path):
    folder, params, state = run
    new = Tracker(tmp_path / "new")
    shutil.copytree(_folder.located(folder), tmp_path / "later")
    (tmp_path / "later" / "posthoc.json").write_text(json.dumps({"version": 2}))
    for call, message in [
        (lambda: Tracker(folder, [power(0.2)]), "Use those schedules"),
        (lambda: Tracker(tmp_path, [power(0.2)]).save(state), "tracked with other schedules"),
        (lambda: Tracker(folder).save(start(new)[1]), "other leaves"),
        (lambda: new.save(ema_jax.set_ema(state, params, step=0, name="posthoc_0")), "restarted"),
        (lambda: new.save(jax_utils.replicate(state)), "unreplicate"),
        (lambda: new.save(optax.chain(new.transform, optax.sgd(1)).init(params)), "misplaced"),
        (lambda: Tracker(tmp_path, skip_nonfinite=True), "apply_if_finite"),
        (lambda: Tracker(tmp_path, [lambda step: 0.9]), "no config"),
        (lambda: rebuild(folder, 0.9, 50), r"nearest are \[20, 40, 60, 80\]"),
        (lambda: rebuild(folder, 0.9, like={"v": 1.0}), "`like` does not"),
        (lambda: rebuild(tmp_path / "later", 0.9), "version 2.*Upgrade"),
        (lambda: sweep(folder, [], float), "empty"),
        (lambda: sweep(folder, [0.9], lambda p: p["w"]), "one number"),
        (lambda: sweep(folder, [0.9], lambda p: np.nan), "NaN for every"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not (tmp_path / "new").exists()


def test_a_dry_run_shows_the_snapshots_and_the_leaves(run, capsys):
    flags = "--sigma-rel=0.07 --dry-run --json --leaves"
    assert main(["rebuild", str(run[0]), *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["step"], found["inputs"][-1]["step"]) == (STEPS, STEPS)
    assert sum(each["weight"] for each in found["inputs"]) == pytest.approx(1)
    assert {x["path"]: x["bytes"] for x in found["leaves"]} == {"frozen/m": 8, "w": 2000}


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [power(0.1), constant(0.9)], ids=str)
def test_a_snapshot_from_before_the_weights_were_loaded_is_not_used(tmp_path, schedule):
    small = {f"bias_{n}": jnp.zeros(1) for n in range(99)}  # The load changes none of these.
    loaded = {"w": jnp.full(500, 1000.0), "x": small}
    tracker = Tracker(tmp_path, [schedule])
    state = tracker.transform.init({**loaded, "w": jnp.zeros(500)})
    tracker.save(state)
    with pytest.raises(ValueError, match="only step 0"):
        rebuild(tmp_path, constant(0.9))
    advance(tracker, (loaded, state), WALK[:40], range(1, 41))
    params, error = rebuild(tmp_path, constant(0.95))
    assert miss({"w": params["w"] - 1000}, constant(0.95), 40) < 1.3 * error < 0.1


def test_a_target_far_out_of_reach_is_refused(run):
    far = constant(0.6)
    with pytest.raises(ValueError, match="above `max_error`.*max_error=") as caught:
        rebuild(run[0], far)
    with pytest.warns(UserWarning, match="reach"):
        _, error = rebuild(
            run[0], far, max_error=float(re.findall(r"max_error=(\S+)", str(caught.value))[0])
        )
    assert error > 0.5
    scores = iter([0, 1])
    with pytest.warns(UserWarning, match="reach"):
        assert sweep(run[0], [far, power(0.1)], lambda _: next(scores)).best == power(0.1)
    with pytest.raises(ValueError, match="above `max_error`"):
        sweep(run[0], [far], pytest.fail)


def test_equal_targets_are_scored_once(run):
    calls = []
    result = sweep(run[0], [0.999, power(0.2), 0.9999], lambda p: calls.append(p) or len(calls))
    assert result.scores.tolist() == [1, 2, 1]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("target", [power(0.15), power(0.1)], ids=str)
def test_the_error_includes_the_rounding_of_16_bit_snapshots(tmp_path, dtype, target):
    tracker, params = Tracker(tmp_path, snapshot_dtype=dtype), {"w": jnp.full(500, 100.0)}
    advance(tracker, (params, tracker.transform.init(params)), WALK, range(10, STEPS + 1, 10))
    params, error = rebuild(tmp_path, target)
    assert 0.7 < miss({"w": params["w"] - 100}, target) / error < 1.4
