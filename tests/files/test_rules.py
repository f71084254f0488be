"""The rules that label a checkpoint, each with names that should trigger it and look-alikes."""

import inspect
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization, traverse_util
from flax.training.dynamic_scale import DynamicScale
from safetensors.numpy import load_file, save_file

import ema_jax
from ema_jax import checkpoint, posthoc, select
from ema_jax.cli import main
from tests import nnx_models
from tests.checkpoints import (
    adam,
    advice,
    contents,
    layer,
    net,
    pair,
    printed_json,
    same,
    saved,
    scalar,
    with_buffer,
    write,
)

# `m` is what is averaged, and `n` what is copied.
QUIET = {
    "a module named like an optimizer": lambda m, n: {
        "field": net(m),
        "camera_optimizer": {"pose": np.full(6, m, "f4")},
    },
    "the same, in the shape of another": lambda m, n: {"field": net(m), "camera_optimizer": net(m)},
    "the same, within the weights": lambda m, n: {
        "params": {"field": net(m), "camera_optimizer": net(m), "optimizer": layer(m)},
        "step": n,
    },
    "the same, with its own optimizer": lambda m, n: {
        "params": net(m),
        "camera_optimizer": {"pose": np.full(6, m, "f4")},
        "camera_opt": adam(n, lambda x: {"pose": np.full(6, x, "f4")}),
    },
    "the same, beside a layer called model": lambda m, n: {
        "params": {
            "model": net(m),
            "opt": layer(m, 7),
            "inner": {"model": layer(m), "optimizer": net(m)},
        },
        "opt_state": {"count": n},
    },
    "a layer called master": lambda m, n: {
        "params": {"master": net(m)},
        "opt_state": adam(n, lambda x: {"master": net(x)}),
    },
    "a rate that optax injects": lambda m, n: {
        "net": net(m),
        "tx": {"count": n, "hyperparams": {"learning_rate": scalar(n)}},
    },
    "Haiku's state": lambda m, n: {
        "params": net(m),
        "state": {"norm": {"average": np.full(5, m, "f4"), "hidden": scalar(m)}},
        "step": n,
    },
    "heads named as moments are": lambda m, n: {
        "params": {"a": net(m), "b": {"mu": net(m), "nu": net(m)}}
    },
    "a running normaliser": lambda m, n: {
        "net": net(m),
        "norm": {"count": n, "mu": np.full(5, m, "f4")},
    },
    "twin critics": lambda m, n: {f"critic_{k}": {"step": n, "net": net(m)} for k in (1, 2)},
    "a target network": lambda m, n: {"params": net(m), "target_params": net(m), "step": n},
    "weights that are one scalar": lambda m, n: {
        "actor": {"params": net(m), "opt_state": adam(n), "step": n},
        "alpha": {"params": scalar(m), "opt_state": adam(n, scalar), "step": n},
    },
    "a scalar with an optimizer beside it": lambda m, n: {
        "actor": net(m),
        "actor_opt": adam(n),
        "log_alpha": scalar(m),
        "alpha_opt": adam(n, scalar),
        "step": n,
    },
    "flax.optim, as score_sde saves it": lambda m, n: {
        "step": n,
        "optimizer": {
            "target": net(m),
            "state": {"step": n, "param_states": {"dense": {"grad_ema": layer(n)}}},
        },
        "params_ema": net(m),
        "ema_rate": scalar(n),
    },
    "PyTorch's pruning and spectral norm": lambda m, n: {
        "fc.weight_orig": np.full((3, 2), m, "f4"),
        "fc.weight_mask": np.full((3, 2), n, "f4"),
        "fc.weight_u": np.full(3, n, "f4"),
        "fc.weight_v": np.full(2, n, "f4"),
        "conv.weight_g": np.full(3, m, "f4"),
        "conv.weight_v": np.full((3, 2), m, "f4"),  # A weight norm's is trained.
    },
    "a loss scale": lambda m, n: {
        "params": net(m),
        "step": n,
        "scaler": serialization.to_state_dict(DynamicScale(scale=scalar(n), fin_steps=n)),
        "chrono": {"train_time": scalar(n)},
    },
    "a loss scale apart from the state": lambda m, n: {
        "state": {"params": net(m), "step": n},
        "amp": {"loss_scale": scalar(n), "counter": n},
    },
    "a mean square": lambda m, n: {"params": net(m), "opt_state": {"square_average": net(n)}},
    "a master copy": lambda m, n: {
        "params": jax.tree.map(lambda x: x.astype(jnp.bfloat16), net(m)),
        "opt_state": {"master": net(m + 2**-10), "inner": adam(n)},
    },
    "moments that equal the weights": lambda m, n: {
        "params": net(m),
        "opt_state": {"count": n, "mu": net(n), "nu": net(n)},
    },
}


@pytest.mark.parametrize("name", QUIET)
def test_what_is_decided_in_silence(name):
    chex.assert_trees_all_equal(same(lambda n: QUIET[name](n, n)), QUIET[name](2, 3))


def every_optimizer():
    """Each public factory of optax and optax.contrib that can be built from these arguments."""
    inner = optax.lion(0.1)
    known = dict.fromkeys(["inner", "opt", "optimizer", "base_optimizer", "fast_optimizer"], inner)
    known |= dict.fromkeys(["adv_optimizer", "inner_optimizer"], inner)
    known |= dict.fromkeys(
        ["learning_rate", "decay", "momentum", "l2_norm_clip", "eta", "gamma"], 0.1
    )
    known |= dict.fromkeys(["noise_multiplier", "slow_step_size", "max_norm", "step_size"], 0.1)
    known |= dict.fromkeys(["max_consecutive_errors", "sync_period", "every_k_schedule"], 2)
    known |= dict(max_backtracking_steps=2, max_linesearch_steps=2, key=jax.random.key(0))
    known |= dict(mask={"dense": True, "head": False}, should_transform_fn=bool)
    known |= dict(transforms={"a": inner, "b": optax.sgd(0.1, 0.9)})
    known |= dict(param_labels={"dense": "a", "head": "b"})
    yield "inject_hyperparams", optax.inject_hyperparams(optax.lion)(0.1)
    yield "MultiSteps", optax.MultiSteps(optax.sgd(0.1, 0.9), 2)
    for module in (optax, optax.contrib):
        for name, factory in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(factory)
            if "GradientTransformation" not in str(signature.return_annotation):
                continue
            needed = [x for x in signature.parameters.values() if x.default is x.empty]
            if all(x.name in known for x in needed):
                names = [x.name for x in needed] + [
                    x for x in ("key", "momentum") if x in signature.parameters
                ]
                yield name, factory(**{x: known[x] for x in names})


NESTINGS = {
    "opt_state": lambda params, state: {"params": params, "opt_state": state},
    "g_opt": lambda params, state: {"g": params, "g_opt": state},
    "a tuple": lambda params, state: {"0": params, "1": state},
    "any name": lambda params, state: {"run": {"net": params, "inner": {"x": state}}, "step": 0},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_optimizer_of_optax_is_copied():
    tested, refused = set(), set()
    for name, tx in every_optimizer():
        if name == "ema":  # Outside a chain, it may as well be an average of the weights.
            tx = optax.chain(tx)
        shapes = jax.eval_shape(tx.init, net(1))
        state = serialization.to_state_dict(shapes)

        def filled(n, state=state):
            def fill(x):
                is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
                return np.zeros(2, "u4") if is_key else np.full(x.shape, 10 * n, x.dtype)

            return jax.tree.map(fill, state)

        for nesting, nest in NESTINGS.items():
            try:
                found = same(lambda n, nest=nest: nest(net(n), filled(n)))
            except ValueError:
                refused.add((name, nesting))
                continue
            expected = nest(net(2), filled(3))
            assert jax.tree.all(jax.tree.map(np.array_equal, found, expected)), (name, nesting)
        tested.add(name)
    assert len(tested) > 60 and {"lion", "lbfgs", "sam", "muon", "partition", "lookahead"} <= tested
    assert all("schedule_free" in name for name, _ in refused)


@pytest.mark.parametrize("flag", ["--ema", "--item=model_ema"])
def test_a_dot_in_a_key_makes_a_branch(flag):
    for n in (1, 3):
        save_file({"model.w": scalar(n), "model_ema.w": scalar(10 * n)}, f"{n}.safetensors")
    command = ["average", "1.safetensors", "3.safetensors", "-o", "out.safetensors"]
    assert main([*command, flag]) == 0
    assert load_file("out.safetensors") == {"w": 20}
    assert main(command) == 0
    assert load_file("out.safetensors") == {"model.w": 2, "model_ema.w": 20}


SPELLINGS = {
    "slashes": "/".join,
    "dots": ".".join,
    "keystr": lambda path: jax.tree_util.keystr([*map(jax.tree_util.DictKey, path)]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_neither_the_format_nor_the_spelling_changes_the_roles(spelling, suffix):
    def flat(m, n):
        tree = {"params": net(m), "opt_state": adam(n), "step": np.array(n)}
        return {SPELLINGS[spelling](x): y for x, y in traverse_util.flatten_dict(tree).items()}

    paths = [f"step_{n}{suffix}" for n in (1, 3)]
    for n, path in zip((1, 3), paths, strict=True):
        np.savez(path, **flat(n, n)) if suffix == ".npz" else save_file(flat(n, n), path)
    checkpoint.write_average(f"out{suffix}", paths, format="same")
    found = dict(np.load("out.npz")) if suffix == ".npz" else load_file("out.safetensors")
    chex.assert_trees_all_equal(found, flat(2, 3))
    assert [x.flat[0] for x in jax.tree.leaves(checkpoint.average(paths))] == [2] * 4


def test_no_optimizer_is_put_into_a_file_of_one_model():
    paths = write(lambda n: {"0": net(n), "1": {"0": {"count": n, "mu": net(-n)}}})
    chex.assert_trees_all_equal(checkpoint.average(paths), net(2))
    for n in (1, 3):
        checkpoint.save(f"{n}.safetensors", {"params": net(n), "g_opt": adam(n)})
    chex.assert_trees_all_equal(checkpoint.average(["1.safetensors", "3.safetensors"]), net(2))


def test_weights_that_are_one_scalar_are_a_model():
    paths = write(lambda n: QUIET["weights that are one scalar"](n, n)["alpha"])
    assert checkpoint.average(paths) == 2


def test_a_replay_buffer_is_refused_unless_the_inputs_share_it():
    def make(n):
        return with_buffer(n, n, n)

    with pytest.raises(ValueError, match="'replay' in step_3 lies in a train state"):
        same(make)
    chex.assert_trees_all_equal(same(lambda n: with_buffer(n, n, 7)), with_buffer(2, 3, 7))
    chex.assert_trees_all_equal(same(make, mask=select(exclude="replay")), with_buffer(2, 3, 3))
    chex.assert_trees_all_equal(same(make, include="replay/obs"), with_buffer(2, 3, 2))
    assert same(make, include="replay")["replay"]["max_priority"] == 2
    with pytest.raises(ValueError, match="'repaly' matches no leaf"):
        same(make, include="repaly")


def test_include_overrules_any_role_and_exclude_wins():
    paths = write(lambda n: {"params": net(n), "opt_state": adam(n)})
    flags = ["--format=same", "--include=opt_state", "--exclude=*/nu", "-o", "out"]
    assert main(["average", *paths, *flags]) == 0
    found = checkpoint.load("out", item="opt_state/0")
    chex.assert_trees_all_equal(found, {"count": 3, "mu": net(-2), "nu": net(-3)})


UNKNOWN = {
    "a replay buffer": lambda n: {"replay": np.full(9, n, "f4"), "env_steps": 1},
    "a history of losses": lambda n: {"losses": np.full(9, n, "f4"), "step": 1},
    "hand-written moments": lambda n: {"adam_m": net(n), "step": 1},
    "summed gradients": lambda n: {"grad_sum": net(n), "step": 1},
    "a state that is not Haiku's": lambda n: {"state": {"seen": np.full(9, n, "f4")}, "step": 1},
    "a flat master copy": lambda n: {"opt_state": {"master": np.full(18, n, "f4")}},
}


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.parametrize(("flag", "value"), [("--include", 2), ("--exclude", 3)])
def test_an_unknown_array_is_refused_with_advice_that_works(capsys, name, flag, value):
    paths = write(lambda n: {"params": net(n), **UNKNOWN[name](n)})
    command = ["average", *paths, "--format=same", "-o", "out"]
    flags = advice(capsys, command, flag)
    assert not pathlib.Path("out").exists()
    assert main([*command, *flags]) == 0
    found = serialization.msgpack_restore(pathlib.Path("out").read_bytes())
    chex.assert_trees_all_equal(found, {"params": net(2), **UNKNOWN[name](value)})


def test_a_master_copy_beside_the_weights_gets_their_average():
    def make(n):
        params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), net(n))
        return {"params": params, "master": net(n), "ema_params": net(10 * n), "step": n}

    assert main(["average", *write(make), "--ema", "--format=same", "-o", "out"]) == 0
    chex.assert_trees_all_equal(checkpoint.load("out", item="master"), net(20))


def test_a_buffer_that_is_excluded_is_not_cast():
    found = same(
        lambda n: with_buffer(n, n, 1000.125), mask=select(exclude="replay"), dtype="bfloat16"
    )
    assert found["params"]["head"]["bias"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(
        found["replay"]["obs"], np.full((5, 2), 1000.125, "f4"), strict=True
    )


def test_optaxs_ema_beside_a_model_is_averaged_with_it():
    def make(m, n):
        return {"params": net(m), "shadow": {"count": n, "ema": net(0.75 * m)}}

    chex.assert_trees_all_equal(same(lambda n: make(n, n)), make(2, 3))


@pytest.mark.parametrize("branch", ["params", "ema_params"])
def test_with_ema_the_weights_and_their_average_are_excluded_together(branch):
    paths = write(lambda n: {"params": net(n), "ema_params": net(10 * n), "step": n})
    flags = ["--ema", "--format=same", f"--exclude={branch}/head", "-o", "out"]
    assert main(["average", *paths, *flags]) == 0
    for item in ("params", "ema_params"):
        found = checkpoint.load("out", item=item)
        chex.assert_trees_all_equal(found, {"dense": layer(20), "head": layer(30, 4)})


def test_a_master_copy_follows_its_weights():
    def make(n):
        return QUIET["a master copy"](n, n) | {"ema_params": net(10 * n)}

    found = same(make, item="params", dtype="float16")
    chex.assert_trees_all_equal(found["opt_state"]["master"], net(2 + 2**-10), strict=True)
    found = same(make, mask=select(exclude="params/head"))["opt_state"]["master"]
    chex.assert_trees_all_equal(found, {"dense": layer(2 + 2**-10), "head": layer(3 + 2**-10, 4)})
    assert main(["average", "step_1", "step_3", "--ema", "--format=same", "-o", "ema"]) == 0
    chex.assert_trees_all_equal(checkpoint.load("ema", item="opt_state/master"), net(20))


@pytest.mark.parametrize(
    "tree",
    [
        {"params": net(1), "opt_state": {"square_average": net(1.1)}},
        {"norm": layer(1), "ema_norm": layer(2), "dense": layer(1, 4)},
        {"params": {"norm": layer(1), "ema_norm": layer(2)}, "step": 1},
    ],
)
def test_what_only_sounds_like_an_average_is_none(tree):
    with pytest.raises(ValueError, match="holds no average"):
        checkpoint.load_ema(write(lambda n: tree, 1)[0])


def statistics(n):
    return {"norm": {"mean": np.full(7, n, "f4"), "var": np.full(7, n, "f4")}}


@pytest.mark.parametrize(
    "averages",
    [
        {"ema_params": net(2), "ema_model_state": {"batch_stats": statistics(2)}},
        {"ema_params": net(2), "ema_batch_stats": statistics(2)},
        {"ema": {"params": net(2), "model_state": {"batch_stats": statistics(2)}}},
        {"ema": {"params": net(2), "batch_stats": statistics(2)}},
    ],
)
def test_averaged_statistics_are_found_for_those_under_model_state(averages):
    raw = {"params": net(1), "model_state": {"batch_stats": statistics(1)}}
    (path,) = write(lambda n: raw | averages | {"step": n}, 1)
    assert main(["average", path, "--ema", "-o", "out"]) == 0
    expected = {"params": net(2), "model_state": {"batch_stats": statistics(2)}}
    chex.assert_trees_all_equal(checkpoint.load("out"), expected)


def test_nnx_with_an_average_and_a_tracker(tmp_path, capsys):
    model = nnx_models.Model()
    own = ema_jax.ema(0.5)
    tx = optax.chain(optax.adam(0.1), own, posthoc.Tracker(tmp_path / "snapshots").transform)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for step in (1, 2):
        nnx_models.train_step(model, optimizer)
        saved(
            tmp_path / f"run/{step}", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
        )
    groups = printed_json(capsys, "inspect", "run")["groups"]
    assert [x["action"] for x in groups if x["role"] == "average"] == [
        "averaged",
        "copied",
        "copied",
    ]
    expected = ema_jax.nnx.ema_model(model, optimizer).first.kernel[...]
    assert main("average run --last 1 --ema -o ema".split()) == 0
    assert main("rebuild run --decay 0.5 --tracked 0.5 -o rebuilt".split()) == 0
    for tree in (checkpoint.load("ema"), checkpoint.load("rebuilt"), checkpoint.load_ema("run")):
        np.testing.assert_array_equal(tree["first"]["kernel"], expected)


def test_steps_from_before_the_average_was_added(capsys):
    def make(n):
        own = {"ema_step": n, "ema_rate": scalar(0.5), "ema_params": net(n)}
        return {"params": net(n), "opt_state": adam(n) | ({"1": own} if n > 1 else {})}

    for flag, way_out in (("--format=same", "--item params"), ("--ema", "--from")):
        assert main(["average", *write(make), flag, "-o", "out"]) == 1
        assert way_out in capsys.readouterr().err
    assert same(make, item="params")["params"]["head"]["bias"][0] == 2


def test_only_a_files_exact_name_drops_it():
    kept = dict.fromkeys(("sampler.py", "scheduler.json", "optimizer.md", "scaler_1.txt"), "x")
    paths = pair(
        lambda n: {"model.safetensors": n, "sampler.safetensors": n, "sampler.bin": "x", **kept}
    )
    checkpoint.write_average("out/", paths)
    assert contents("out") == {
        "model.safetensors": 2,
        "sampler.safetensors": 2,
        **dict.fromkeys(kept, b"x"),
    }


@pytest.mark.parametrize(
    ("names", "is_clamped"),
    [
        (["bn.running_var"], True),
        (["bn/moving_variance"], True),
        (["batch_stats/norm/var"], True),
        (["obs/var", "obs/mean"], True),
        (["z_log_var.bias", "z_mean.bias"], False),
        (["z_log_var", "z_log_mean"], False),
        (["variance_adaptor.weight"], False),
        (["prior/var"], False),
    ],
)
def test_only_a_variance_is_clamped(names, is_clamped):
    for n in (8, 1):
        save_file({name: np.float32([n]) for name in names}, f"m{n}")
    checkpoint.write_average("out", ["m1", "m8"], [1.5, -0.5])
    assert load_file("out")[names[0]] == (1 if is_clamped else -2.5)


@pytest.mark.parametrize("format", [None, "same"])
def test_a_cast_and_a_leaf_that_is_wider_than_its_model(format):
    tree = {"w": np.ones(9, jnp.bfloat16), "router": np.float32([1.001]), "kept": np.ones(1, "f2")}
    paths = write(lambda n: tree)

    def dtypes(**options):
        checkpoint.write_average("out", paths, format=format, **options)
        return {key: x.dtype.name for key, x in checkpoint.load("out").items()}

    found = dtypes(dtype="bfloat16")
    assert found == {"w": "bfloat16", "router": "float32", "kept": "bfloat16"}
    assert set(dtypes(dtype="float32").values()) == {"float32"}


@pytest.mark.parametrize("steps", [(1, 3), (1,)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_run_that_diverged_before_its_first_input(steps, value):
    paths = write(lambda n: {"params": net(value), "step": n}, *steps)
    with pytest.raises(ValueError, match="is NaN or infinite in every input.*--until"):
        checkpoint.write_average("out", paths, format="same")
    assert not pathlib.Path("out").exists()


def test_a_mask_and_a_few_placeholders_are_no_divergence():
    shared = {
        "mask": np.triu(np.full((3, 9), -np.inf, np.float32)),
        "limits": np.float32([np.inf, np.nan, 1, 2, 3]),
    }
    paths = write(lambda n: {"params": shared, "step": n}, 1, 3)
    np.testing.assert_equal(jax.device_get(checkpoint.average(paths)), shared)


def test_the_groups_hold_every_leaf_once(capsys):
    for make in QUIET.values():
        (path,) = write(lambda n, make=make: make(n, n), 1)
        groups = printed_json(capsys, "inspect", path)["groups"]
        assert sum(x["arrays"] for x in groups) == len(traverse_util.flatten_dict(make(1, 1)))
