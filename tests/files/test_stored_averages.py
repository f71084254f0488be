"""Finding the average that a checkpoint stores, whoever kept it."""

import json
import pathlib

import chex
import jax
import numpy as np
import optax
import pytest
from flax import serialization

import ema_jax
from ema_jax import checkpoint, posthoc, schedules, select
from ema_jax.cli import main
from tests.checkpoints import composite, saved
from tests.libraries import LIBRARIES, Msgpack, Safetensors
from tests.models import make_state, trained

RAW, EMA, OTHER = (
    {"dense": {"w": np.full(2, n, "f4"), "b": np.full(1, n, "f4")}} for n in (1, 2, 3)
)
STEP = np.array(7)


def stored(tree, name="c"):
    Msgpack().write(pathlib.Path(name), tree)
    return name


LAYOUTS = [
    {"params": RAW, "ema_params": EMA, "step": STEP},
    {"params": RAW, "params_ema": EMA},
    {"params": {"params": RAW}, "emaParams": {"params": EMA}, "step": STEP},
    {"state": {"model": RAW, "step": STEP, "EMAModel": {"model": EMA}}},
    {
        "params": RAW,
        "opt_state": {"0": {"count": STEP, "mu": OTHER, "nu": OTHER}, "1": {"ema_params": EMA}},
    },
    {"params": RAW, "weight_average": EMA, "schema": OTHER, "grad_ema": OTHER, "step": STEP},
    {"generator": RAW, "generator_ema": EMA, "critic": {"w": np.ones(3)}},
]


def adam(n):
    moment = {"w": np.full(2, n, np.float32)}
    return {"0": {"count": np.array(n), "mu": moment, "nu": moment}}


@pytest.mark.parametrize("tree", LAYOUTS)
def test_layouts(tree):
    assert main(["average", stored(tree), "--ema", "-o", "out.safetensors"]) == 0
    for found in (checkpoint.load_ema("c"), checkpoint.load("out.safetensors")):
        chex.assert_trees_all_equal(found.get("params", found), EMA)
    chex.assert_trees_all_equal(checkpoint.load_ema("c", like=RAW), EMA)


@pytest.fixture(scope="module")
def state():
    tx = optax.chain(optax.adam(0.1), ema_jax.ema(mask=select("Dense_0")))
    return trained(make_state(tx), 2)


@pytest.mark.parametrize("name", ["safetensors", "msgpack", "npz", "orbax", "zarr", "folder"])
@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_formats(tmp_path, capsys, state, name, whose):
    tree = jax.device_get(serialization.to_state_dict(state))
    if whose == "theirs":
        tree = {"params": tree["params"], "ema": jax.device_get(state.ema_params), "step": STEP}
    library = LIBRARIES[name][0]
    path = tmp_path / f"step_2{library.suffix}"
    if whose == "ours" and name in ("orbax", "folder"):
        saved(path / "state" if name == "folder" else path, state)
    else:
        library.write(path, without_none(tree) if name != "msgpack" else tree)
    chex.assert_trees_all_equal(checkpoint.load_ema(tmp_path), state.ema_params)
    assert main(["inspect", str(path)]) == 0
    assert "average" in capsys.readouterr().out.splitlines()[0].removeprefix(str(path))
    assert main(["average", str(tmp_path), "--last=1", "--ema", "-o", "out.safetensors"]) == 0
    expected = state.ema_variables if whose == "ours" else state.ema_params
    chex.assert_trees_all_equal(checkpoint.load("out.safetensors"), expected)


def without_none(tree):
    return {
        k: without_none(x) if isinstance(x, dict) else x for k, x in tree.items() if x is not None
    }


def test_the_raw_statistics_go_with_an_average_that_has_none():
    stored({"params": RAW, "batch_stats": OTHER["dense"], "ema_params": EMA, "step": STEP})
    chex.assert_trees_all_equal(checkpoint.load_ema("c"), EMA)
    expected = {"params": EMA, "batch_stats": OTHER["dense"]}
    chex.assert_trees_all_equal(checkpoint.load_ema("c", collections=True), expected)


def test_several_averages_need_a_name(capsys):
    stored({"params": RAW, "ema": {"fast": EMA, "slow": OTHER}, "step": STEP})
    with pytest.raises(ValueError, match="several averages: 'ema/fast', 'ema/slow'"):
        checkpoint.load_ema("c")
    chex.assert_trees_all_equal(checkpoint.load_ema("c", name="ema/slow"), OTHER)
    assert main(["average", "c", "--ema", "--item=ema/slow", "--format=same", "-o", "out"]) == 0
    assert "Replaced 'params', 'ema/slow'." in capsys.readouterr().out
    found = Msgpack().read(pathlib.Path("out"))
    chex.assert_trees_all_equal(
        found, {"params": OTHER, "ema": {"fast": EMA, "slow": OTHER}, "step": STEP}
    )


def test_models_of_one_shape_each_get_their_own():
    stored({"critic_1": RAW, "critic_1_ema": EMA, "critic_2": RAW, "critic_2_ema": OTHER})
    for item, expected in (("critic_1", EMA), ("critic_2", OTHER)):
        assert main(["average", "c", "--ema", "--item", item, "-o", "out"]) == 0
        chex.assert_trees_all_equal(checkpoint.load("out"), expected)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"target": EMA, "opt_state": adam(1)}, "shape of the weights: 'target'"),
        ({"ema": {"dense": {"w": np.ones(2, "f4")}}}, "holds no average"),
        ({"ema": {"dense": {"w": np.ones(3, "f4"), "b": np.ones(1, "f4")}}}, "holds no average"),
        ({"ema": EMA | {"more": np.ones(1, "f4")}}, "holds no average"),
        ({"opt_state": {"0": {"count": STEP, "ema": EMA}}}, "holds no average"),
    ],
)
def test_what_is_no_average_is_refused(others, message):
    stored({"params": RAW, "step": STEP, **others})
    with pytest.raises(ValueError, match=message):
        checkpoint.load_ema("c")
    for flags in ([], ["--item=params"]):
        assert main(["average", "c", "--ema", "-o", "out", *flags]) == 1


def test_optaxs_ema_of_the_weights_is_biased():
    stored({"params": RAW, "step": STEP, "shadow": {"count": STEP, "ema": EMA}})
    with pytest.raises(ValueError, match="starts from zero.*bias_correction.*name='shadow/ema'"):
        checkpoint.load_ema("c")
    chex.assert_trees_all_equal(checkpoint.load_ema("c", name="shadow/ema"), EMA)


def test_ema_keeps_the_statistics_where_there_is_no_step():
    stored({"params": RAW, "batch_stats": OTHER, "ema_params": EMA})
    assert main("average c --ema -o out".split()) == 0
    chex.assert_trees_all_equal(checkpoint.load("out"), {"params": EMA, "batch_stats": OTHER})


def test_ema_finds_score_sdes_average():
    stored({"step": STEP, "optimizer": {"target": RAW, "state": {"step": STEP}}, "params_ema": EMA})
    chex.assert_trees_all_equal(checkpoint.load_ema("c"), EMA)
    chex.assert_trees_all_equal(checkpoint.load("c"), RAW)


def test_a_file_that_is_the_average():
    state = trained(make_state(), 2)
    checkpoint.export("model", state)
    chex.assert_trees_all_equal(checkpoint.load_ema("model.ema.safetensors"), state.ema_params)
    variables = checkpoint.load_ema("model.ema.safetensors", collections=True)
    chex.assert_trees_all_equal(variables, state.ema_variables)
    with pytest.raises(ValueError, match="no average.*use checkpoint.load"):
        checkpoint.load_ema("model.original.safetensors")


@pytest.mark.parametrize("library", [Msgpack(), Safetensors()], ids=["msgpack", "safetensors"])
def test_tracking_a_foreign_average_cuts_the_error_of_a_rebuild(library):
    rng = np.random.default_rng(0)
    weights = ema = truth = np.zeros(200)
    for step in range(1, 1001):
        weights = weights + rng.normal(size=200)
        ema, truth = 0.98 * ema + 0.02 * weights, 0.99 * truth + 0.01 * weights
        if step % 100 == 0:
            tree = {"params": {"w": weights}, "params_ema": {"w": ema}, "step": np.array(step)}
            library.write(pathlib.Path(f"step_{step}{library.suffix}"), tree)

    def miss(params):
        return np.linalg.norm(params["w"] - truth) / np.linalg.norm(weights - truth)

    target = schedules.constant(0.99)
    with pytest.warns(UserWarning, match="reach|error"):
        untracked = miss(posthoc.rebuild(".", target, item="params", max_error=1).params)
    flat = schedules.constant(0.98)
    for tracked in ({"params_ema": flat}, flat):
        assert miss(posthoc.rebuild(".", target, tracked=tracked).params) < untracked / 5
    flags = "--decay=0.99 --flat --format=same -o out --tracked"
    assert main(["rebuild", ".", *flags.split(), json.dumps(schedules.to_config(flat))]) == 0
    written = library.read(pathlib.Path("out"))
    chex.assert_trees_all_equal(written["params"], written["params_ema"])
    assert miss(written["params"]) < untracked / 5
    with pytest.raises(ValueError, match=r"no average 'shadow'.*\['params_ema'\]"):
        posthoc.rebuild(".", target, item="params", tracked={"shadow": flat})


def scaled(tree, factor):
    return jax.tree.map(lambda x: np.float32(factor) * x, tree)


def train_state(step, weights, average=None):
    own = {"ema_step": np.array(step), "ema_rate": np.array(0.5, "f4"), "ema_params": average}
    opt_state = adam(step) | ({} if average is None else {"1": own})
    return {"step": np.array(step), "params": weights, "opt_state": opt_state}


@pytest.mark.parametrize("as_items", [False, True])
@pytest.mark.parametrize("both_have_one", [False, True])
def test_an_average_belongs_to_its_own_train_state(tmp_path, as_items, both_have_one):
    """The two models have the same keys and shapes."""
    critics = scaled(OTHER, -1) if both_have_one else None
    for step in (1, 2):
        tree = {"gen": train_state(step, RAW, EMA), "disc": train_state(step, OTHER, critics)}
        path = tmp_path / f"run/{step}"
        composite(path, **tree) if as_items else saved(path, tree)
    export = ["average", "run", "--last=1", "--ema", "-o", "out"]
    for item in ("gen", "gen/params", "gen/opt_state/1/ema_params"):
        assert main([*export, "--item", item]) == 0
        chex.assert_trees_all_equal(checkpoint.load("out"), EMA)
    chex.assert_trees_all_equal(checkpoint.load_ema("run", name="gen" if critics else None), EMA)
    assert main(["inspect", "run"]) == 0

    assert main([*export, "--item=disc/params"]) == (0 if both_have_one else 1)
    chex.assert_trees_all_equal(checkpoint.load("out"), critics or EMA)
    flags = "--decay=0 --flat --item=disc/params --format=same -o rebuilt"
    assert main(["rebuild", "run", *flags.split()]) == 0
    chex.assert_trees_all_equal(checkpoint.load("rebuilt", item="gen/opt_state/1/ema_params"), EMA)
    if not both_have_one:
        with pytest.raises(ValueError, match="holds no average"):
            posthoc.rebuild("run", 0.5, item="disc/params", tracked=schedules.constant(0.5))


@pytest.mark.parametrize(
    ("name", "tree", "flags"),
    [
        ("c", {"params": RAW, "non_ema_params": OTHER, "step": STEP}, []),
        ("resnet_ema_0.999.msgpack", train_state(1, RAW), []),
        ("no_ema.msgpack", RAW, []),
        ("average.msgpack", RAW, []),
        (
            "c",
            {"g": RAW, "g_ema": EMA, "d": {"w": np.ones(3)}, "g_optimizer": adam(1)},
            ["--item=d"],
        ),
    ],
)
def test_raw_weights_never_pass_for_an_average(capsys, name, tree, flags):
    assert main(["average", stored(tree, name), "--ema", "-o", "out", *flags]) == 1
    assert "holds no average" in capsys.readouterr().err


def test_statistics_that_an_average_lacks_or_keeps_apart():
    def norm(n):
        return {"norm": {"mean": np.float32([n]), "var": np.float32([n])}}

    stored({"model": RAW | norm(1), "ema": EMA, "step": STEP})  # As nnx.EMA of the Params.
    chex.assert_trees_all_equal(checkpoint.load_ema("c"), EMA | norm(1))
    stored({"params": {"params": RAW, "batch_stats": norm(1)}, "ema_params": EMA, "step": STEP})
    chex.assert_trees_all_equal(checkpoint.load_ema("c"), {"params": EMA, "batch_stats": norm(1)})
    raw = {"params": RAW, "batch_stats": norm(1), "step": STEP}
    stored(raw | {"ema_params": EMA, "ema_batch_stats": norm(2)})
    variables = checkpoint.load_ema("c", collections=True)
    chex.assert_trees_all_equal(variables, {"params": EMA, "batch_stats": norm(2)})


def test_an_average_that_fits_two_models(capsys):
    stored({"params_g": RAW, "params_d": OTHER, "ema_params": EMA})
    command = ["average", "c", "--ema", "--format=same", "-o", "out"]
    assert main(command) == 1
    assert "unclear which weights" in capsys.readouterr().err
    assert main([*command, "--item=params_g"]) == 0
    expected = {"params_g": EMA, "params_d": OTHER, "ema_params": EMA}
    chex.assert_trees_all_equal(Msgpack().read(pathlib.Path("out")), expected)


def test_rebuilding_a_train_state_that_is_one_safetensors_file():
    def state(step, weights, average):
        return train_state(step, scaled(RAW, weights)) | {"ema_params": scaled(RAW, average)}

    for step in (1, 2):
        checkpoint.save(f"step_{step}.safetensors", state(step, step, 100))
    assert main(["rebuild", ".", "--swa=1", "--format=same", "-o", "out"]) == 0
    chex.assert_trees_all_close(checkpoint.load("out", item=""), state(2, 1.5, 1.5))
