"""The rules that label a checkpoint, each with names that should trigger it and look-alikes."""

import inspect
import warnings

import chex
import equinox as eqx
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
    "a counter and moments in a tuple": lambda m, n: {
        "0": net(m),
        "1": {"0": n, "1": net(-n), "2": net(-n)},
    },
    "a rate that optax injects": lambda m, n: {
        "net": net(m),
        "tx": {"count": n, "hyperparams": {"learning_rate": scalar(n)}},
    },
    "Haiku's state": lambda m, n: {
        "params": net(m),
        "state": {"norm": {"average": np.full(5, m, "f4"), "scale": scalar(m)}},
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
        "best_return": scalar(n),
        "step": n,
    },
    "an unknown optimizer with a counter": lambda m, n: {
        "net": net(m),
        "mine": {"step": n, "buffer": net(-n)},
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
@pytest.mark.filterwarnings("ignore:.*schedule_free", "ignore::DeprecationWarning")
def test_every_optimizer_of_optax_is_copied():
    tested = set()
    for name, tx in every_optimizer():
        shapes = jax.eval_shape(tx.init, net(1))
        state = serialization.to_state_dict(shapes)

        def filled(n, state=state):
            def fill(x):
                is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
                return np.zeros(2, "u4") if is_key else np.full(x.shape, 10 * n, x.dtype)

            return jax.tree.map(fill, state)

        for nesting, nest in NESTINGS.items():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = same(lambda n, nest=nest: nest(net(n), filled(n)))
            is_right = jax.tree.all(jax.tree.map(np.array_equal, found, nest(net(2), filled(3))))
            # optax.ema alone, under no optimizer's name, may as well be an average of the weights.
            is_doubted = any("may as well average the updates" in str(w.message) for w in caught)
            assert is_right != is_doubted, (name, nesting)
            assert is_doubted == (name == "ema" and nesting == "any name")
            assert nesting in ("a tuple", "any name") or "schedule_free" in name or not caught, (
                name,
                nesting,
            )
        tested.add(name)
    assert len(tested) > 60 and {"lion", "lbfgs", "sam", "muon", "partition", "lookahead"} <= tested


@pytest.mark.parametrize("flag", ["--ema", "--item=model_ema"])
def test_a_dot_in_a_key_makes_no_branch(flag, capsys):
    for n in (1, 3):
        save_file({"model.w": scalar(n), "model_ema.w": scalar(10 * n)}, f"{n}.safetensors")
    command = ["average", "1.safetensors", "3.safetensors", "-o", "out.safetensors"]
    assert main([*command, flag]) == 1
    way_out = f"'model_ema.w', makes no branch. Drop {flag.partition('=')[0]}"
    assert way_out in capsys.readouterr().err
    assert main(command) == 0
    assert load_file("out.safetensors") == {"model.w": 2, "model_ema.w": 20}


def test_no_optimizer_is_put_into_a_file_of_one_model():
    paths = write(lambda n: {"0": net(n), "1": {"0": {"count": n, "mu": net(-n)}}})
    with pytest.raises(ValueError, match="unclear where the weights.*choices are: '0'"):
        checkpoint.average(paths)
    for n in (1, 3):
        checkpoint.save(f"{n}.safetensors", {"params": net(n), "g_opt": adam(n)})
    with pytest.warns(UserWarning, match="'g_opt' in 3.safetensors is training state.*--item"):
        checkpoint.write_average("out", ["1.safetensors", "3.safetensors"])


def test_weights_that_are_one_scalar_are_a_model():
    paths = write(lambda n: QUIET["weights that are one scalar"](n, n)["alpha"])
    assert checkpoint.average(paths) == 2


def test_a_replay_buffer_is_a_doubt_that_a_flag_settles():
    def make(n):
        return with_buffer(n, n, n)

    with pytest.warns(UserWarning, match="'replay' lies in a train state.*--include or --exclude"):
        chex.assert_trees_all_equal(same(make), with_buffer(2, 3, 2))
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


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (
            {"params": net(1), "opt_state": {"slow": net(1.1)}},
            "'opt_state/slow' is copied.*lies near",
        ),
        ({"net": net(1), "g_opt_state": {"flat": np.ones(9)}}, "'g_opt_state' is copied"),
        ({"params": net(1), "opt_state": {"polyak_average": net(1.1)}}, "is taken for an average"),
        ({"params": net(1), "opt_state": {"master": np.ones(18)}}, "'opt_state/master' is copied"),
        ({"params": net(1), "x": {"count": 1, "ema": net(0)}}, "'x/ema'.*average the updates"),
        ({"params": net(1), "m": net(9), "step": 1}, "'m' mirrors the weights, and is averaged"),
        ({"params": net(1), "grad_sum": net(9), "step": 1}, "'grad_sum' mirrors the weights"),
        ({"params": net(1), "state": {"replay": np.ones(9)}, "step": 1}, "'state' lies in a train"),
        ({"params": net(1), "replay": np.ones(9), "env_steps": 1}, "'replay' lies in a train"),
        (
            {"params": net(1), "log_temp": scalar(1), "alpha_opt": adam(1, scalar)},
            "'log_temp' is copied.*'alpha_opt' may train it",
        ),
    ],
)
def test_a_guess_says_what_it_did(tree, message):
    with pytest.warns(UserWarning, match=message):
        same(lambda n: tree)


@pytest.mark.parametrize(("first", "warns"), [("opt_state.0.mu", True), ("opt.decoder", False)])
def test_moments_among_dotted_keys_are_a_doubt(doubts, first, warns):
    for n in (1, 3):
        save_file(
            dict.fromkeys(["params.w", f"{first}.w"], np.full(2, n, "f4")), f"{n}.safetensors"
        )
    assert main("average . --all -o out".split()) == 0
    assert [f"'{first}.w' may be optimizer state" in text for text in doubts] == [True] * warns
    doubts.clear()
    assert main(f"average . --all -o out --exclude {first}.*".split()) == 0
    assert [x[0] for x in load_file("out").values()] == [3, 2]


def test_moments_after_an_equinox_model_are_a_doubt():
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    eqx.tree_serialise_leaves("twins.eqx", (model, 7, model))
    checkpoint.write_average("out.eqx", ["twins.eqx"] * 2)
    state = optax.adam(0.1).init(eqx.filter(model, eqx.is_array))
    eqx.tree_serialise_leaves("run.eqx", (model, state))
    with pytest.warns(UserWarning, match="may be optimizer state"):
        checkpoint.write_average("out.eqx", ["run.eqx"] * 2)


@pytest.mark.parametrize(("dtype", "expected"), [(jnp.bfloat16, 20), (np.float32, 2)])
def test_a_copy_beside_the_weights_is_their_master_only_if_it_is_wider(dtype, expected):
    def make(n):
        params = jax.tree.map(lambda x: x.astype(dtype), net(n))
        return {"params": params, "copy": net(n), "ema_params": net(10 * n), "step": n}

    assert main(["average", *write(make), "--ema", "--format=same", "-o", "out"]) == 0
    chex.assert_trees_all_equal(checkpoint.load("out", item="copy"), net(expected))


def test_a_buffer_that_is_excluded_is_not_cast():
    found = same(
        lambda n: with_buffer(n, n, 1000.125), mask=select(exclude="replay"), dtype="bfloat16"
    )
    assert found["params"]["head"]["bias"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(
        found["replay"]["obs"], np.full((5, 2), 1000.125, "f4"), strict=True
    )


def test_optaxs_ema_near_the_weights_is_their_average():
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
    assert main(["average", "step_1", "step_3", "--ema", "--format=same", "-o", "out"]) == 0
    chex.assert_trees_all_equal(checkpoint.load("out", item="opt_state/master"), net(20))


@pytest.mark.parametrize(
    "tree",
    [
        {"params": net(1), "opt_state": {"square_average": net(1.1)}},
        {"params": net(1), "opt_state": {"average": net(0.01)}},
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


@pytest.mark.parametrize(
    ("rate", "average", "warns"), [(1e-3, 9, True), (1e-3, 1.1, False), (0.4, 9, False)]
)
def test_an_average_that_is_mostly_its_start(capsys, doubts, rate, average, warns):
    own = {"ema_step": 13, "ema_rate": scalar(rate), "ema_params": net(average)}
    (path,) = write(lambda n: {"params": net(1), "opt_state": {"0": own}, "step": 13}, 13)
    assert main(["average", path, "--ema", "-o", "out"]) == 0
    for found in (doubts, printed_json(capsys, "inspect", path)["doubts"]):
        assert [
            all(x in text for x in ("99%", "start_step=1", "nnx.restart")) for text in found
        ] == [True] * warns
    doubts.clear()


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

    with pytest.warns(UserWarning, match="'router' is kept wider.*--exclude"):
        assert set(dtypes(dtype="bfloat16").values()) == {"bfloat16"}
    found = dtypes(dtype="bfloat16", mask=select("w"))
    assert found == {"w": "bfloat16", "router": "float32", "kept": "bfloat16"}
    assert set(dtypes(dtype="float32").values()) == {"float32"}


@pytest.mark.parametrize("steps", [(1, 3), (1,)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_run_that_diverged_before_its_first_input(steps, value):
    paths = write(lambda n: {"params": net(value), "step": n}, *steps)
    with pytest.warns(UserWarning, match="is NaN or infinite in every input.*--until"):
        checkpoint.write_average("out", paths, format="same")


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
