"""Folders of several files: what is averaged, copied, left out and compared."""

import json
import os
import pathlib
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ema_jax import checkpoint
from ema_jax.cli import main
from tests.checkpoints import contents, folder, pair, resume_files, write_shards


def everything(m, n):
    return {
        "model.safetensors": m,
        "model_1.safetensors": m,
        "2_Dense/model.safetensors": m,
        "second/adapter_model.safetensors": m,
        "1_Pooling/config.json": {"mean": True},
        "modules.json": [{"path": "2_Dense"}],
        "additional_chat_templates/tools.jinja": "{{ x }}",
        "scheduler/scheduler_config.json": {"steps": 9},
        "README.md": f"Step {n}",
    }


def test_a_published_folder_is_complete_and_the_same_format_resumes():
    paths = pair(lambda n: everything(n, n) | resume_files(n))
    checkpoint.write_average("published/", paths)
    checkpoint.write_average("explicit/", paths, format="safetensors")
    checkpoint.write_average("same", paths, format="same")
    expected = contents(folder("a", everything(2, 3)))
    assert contents("published") == contents("explicit") == expected
    assert contents("same") == contents(folder("b", everything(2, 3) | resume_files(3)))


def test_one_model_of_a_folder_names_the_others():
    paths = pair(lambda n: everything(n, n) | resume_files(n))
    for path in paths:
        checkpoint.save(f"{path}/2_Dense/model.safetensors", {"other": np.ones(3)})
    with pytest.raises(ValueError, match="leave out '2_Dense'.*item='model'"):
        checkpoint.write_average("out.safetensors", paths)
    checkpoint.write_average("out.safetensors", paths, item="model")
    assert (
        load_file("out.safetensors")["w"][0]
        == checkpoint.average(paths, item="second")["w"][0]
        == 2
    )


def test_a_runs_steps_are_no_branches_of_its_folder():
    folder("run", {"model.safetensors": 9, "checkpoint-1/model.safetensors": 1, "config.json": {}})
    checkpoint.write_average("out/", ["run"])
    assert contents("out") == {"model.safetensors": 9, "config.json": b"{}"}
    folder("other", {"best/model.safetensors": 9, "step_1/model.safetensors": 1})
    with pytest.raises(ValueError, match=r"is a run.*--last.*checkpoint.steps\('other'\)"):
        checkpoint.load("other")
    with pytest.raises(TypeError, match=r"checkpoint.steps\('other'\)"):
        checkpoint.average("other")


def test_the_main_models_keys_win_a_clash():
    for n in (1, 3):
        folder(f"{n}", {"head/model.safetensors": 10 * n})
        checkpoint.save(f"{n}/model.safetensors", {"head": {"w": np.float32([n, n])}})
    assert checkpoint.average(["1", "3"], item="head")["w"][0] == 2
    checkpoint.write_average("out/", ["1", "3"])
    assert load_file("out/head/model.safetensors")["w"][0] == 20


def test_a_scalar_weight_beside_an_optimizers_file_is_averaged():
    for n in (1, 3):
        folder(f"{n}", {"optimizer.safetensors": n})
        save_file({"logit_scale": np.array(n, "f4")}, f"{n}/model.safetensors")
    checkpoint.write_average("out", ["1", "3"], format="same")
    assert load_file("out/model.safetensors")["logit_scale"] == 2


def diffusion(raw, ema):
    weights = "diffusion_pytorch_model.safetensors"
    return {f"unet/{weights}": raw, f"unet_ema/{weights}": ema, "unet/config.json": {}}


def test_a_unet_beside_its_ema():
    paths = pair(lambda n: diffusion(n, 10 * n))
    assert checkpoint.average(paths)["w"][0] == 2
    assert checkpoint.load_ema(".")["w"][0] == 30
    for name, flags, expected in [("a/", [], (2, 20)), ("b/", ["--ema"], (20, 20))]:
        assert main(["average", *paths, "-o", name, *flags]) == 0
        assert contents(name) == contents(folder(f"expected/{name}", diffusion(*expected)))
    checkpoint.write_average("one/", paths, item="unet")
    assert contents("one") == {"diffusion_pytorch_model.safetensors": 2, "config.json": b"{}"}


def test_a_pipeline_has_no_one_model():
    files = {f"{part}/model.safetensors": 1 for part in ("text_encoder", "text_encoder_2")}
    with pytest.raises(ValueError, match="'text_encoder', 'text_encoder_2'.*--format same"):
        checkpoint.load(folder("pipeline", files))


@pytest.mark.parametrize(
    "copy",
    [
        "pytorch_model.bin",
        "pytorch_model-00001-of-00002.bin",
        "model.fp16.safetensors",
        "tf_model.h5",
        "onnx/model.onnx",
        "model-q4.gguf",
    ],
)
def test_a_second_copy_of_the_weights_is_left_out(copy):
    paths = pair(lambda n: {"model.safetensors": n, copy: n if "fp16" in copy else pickle.dumps(n)})
    with pytest.warns(UserWarning, match=f"leaves out {copy.split('/')[0]}:"):
        checkpoint.write_average("out/", paths)
    assert contents("out") == {"model.safetensors": 2}


@pytest.mark.parametrize("part", ["projector.bin", "vae/diffusion_pytorch_model.bin"])
def test_a_part_that_cannot_be_read_must_be_the_same_in_all(part):
    paths = pair(lambda n: {"model.safetensors": n, part: pickle.dumps(n)})
    with pytest.raises(ValueError, match=f"{part} differs.*a pickle.*safetensors"):
        checkpoint.write_average("out/", paths)
    with pytest.raises(ValueError, match=f"leave out '{part}'"):
        checkpoint.write_average("one.safetensors", paths)
    paths = pair(lambda n: {part: pickle.dumps(0)})
    checkpoint.write_average("out/", paths)
    assert contents("out") == {"model.safetensors": 2, part: pickle.dumps(0)}


def test_a_link_to_a_parent_is_not_followed():
    folder("m", {"model.safetensors": 1, "sub/notes.txt": "x"})
    os.symlink("..", "m/sub/loop")
    checkpoint.write_average("out/", ["m"])
    assert contents("out") == {"model.safetensors": 1, "sub/notes.txt": b"x"}


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("pytorch_lora_weights",) * 2, ("model.fp16", "model"), ("anything", "model")],
)
def test_the_weights_get_the_name_that_a_library_looks_for(by_file, name, expected):
    paths = pair(lambda n: {f"{name}.safetensors": n})
    checkpoint.write_average("out/", [f"{x}/{name}.safetensors" if by_file else x for x in paths])
    assert contents("out") == {f"{expected}.safetensors": 2}


def test_shards_that_are_named_by_their_index(tmp_path):
    for n in (2, 4):
        write_shards(tmp_path / f"{n}", n)
    indexes = [f"{n}/model.safetensors.index.json" for n in (2, 4)]
    for name, format in (("same", "same"), ("plain", None)):
        checkpoint.write_average(name, indexes, format=format)
        assert sorted(os.listdir(name)) == sorted(os.listdir("4"))
        assert checkpoint.load(name)["w"][0] == 3


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_config_names_the_new_dtype(key):
    config = {key: "float32", "text_config": {key: "float32"}}
    paths = pair(lambda n: {"model.safetensors": n, "config.json": config})
    checkpoint.write_average("out/", paths, dtype="bfloat16")
    written = json.loads(pathlib.Path("out/config.json").read_text())
    assert written == {key: "bfloat16", "text_config": {key: "bfloat16"}}


def test_a_quantised_model_keeps_its_types():
    save_file({"a.weight": np.ones(2, jnp.float8_e4m3fn), "a.weight_scale": np.ones(1, "f4")}, "q")
    for dtype in ("bfloat16", "float32"):
        for call in (checkpoint.average, lambda *x, **k: checkpoint.write_average("out", *x, **k)):
            with pytest.raises(
                ValueError, match="'a.weight' must stay float8_e4m3fn. Drop --dtype"
            ):
                call(["q", "q"], dtype=dtype)


def added(*tokens):
    return {"added_tokens": [{"id": 2 + n, "content": x} for n, x in enumerate(tokens)]}


MEANINGS = [
    (
        "adapter_config.json",
        {"r": 4, "lora_alpha": 4},
        {"r": 4, "lora_alpha": 16},
        "is 1.0.*but 4.0",
    ),
    (
        "adapter_config.json",
        {"r": 4, "lora_alpha": 4},
        {"r": 4, "lora_alpha": 4, "use_rslora": True},
        "but 2.0",
    ),
    ("adapter_config.json", {"r": 4, "alpha": 4}, {"r": 4, "alpha": 8}, "scale"),
    ("adapter_config.json", {"r": "4"}, {"r": 4}, "'r' is '4' in .*adapter_config.json. Write"),
    ("adapter_config.json", {"lora_alpha": 4}, {"lora_alpha": "n/a"}, "'lora_alpha' is 'n/a'"),
    ("second/adapter_config.json", {"alpha_pattern": {"q": 2}}, {}, "alpha_pattern"),
    ("tokenizer.json", added("<yes>", "<no>"), added("<no>", "<yes>"), "token '<no>' is 3.*but 2"),
    (
        "tokenizer.json",
        {"model": {"vocab": [["a", 0], ["b", 0]]}},
        {"model": {"vocab": [["b", 0], ["a", 0]]}},
        "token 'a'",
    ),
    ("tokenizer/vocab.json", {"a": 0, "b": 1}, {"a": 1, "b": 0}, "token 'a'"),
    ("added_tokens.json", {"<yes>": 2}, {"<no>": 2}, "token '<no>' is absent"),
    ("added_tokens.json", {"<yes>": "2"}, {"<yes>": 2}, "token '<yes>' is '2' in .* but 2 in"),
    ("vocab.txt", "a\nb\n", "b\na\n", "token 'a'"),
    (
        "tokenizer_config.json",
        {"added_tokens_decoder": {"2": {"content": "x"}}},
        {"added_tokens_decoder": {"3": {"content": "x"}}},
        "token 'x'",
    ),
    ("spiece.model", b"\x0a\x01", b"\x0a\x02", "tokenizers"),
    (
        "config.json",
        {"id2label": {"0": "cat", "1": "dog"}},
        {"id2label": {"0": "dog", "1": "cat"}},
        "label 'cat'",
    ),
]


@pytest.mark.parametrize(("name", "first", "second", "message"), MEANINGS)
def test_weights_that_mean_different_things_are_refused(name, first, second, message):
    paths = pair(lambda n: {"model.safetensors": n, name: first if n == 1 else second})
    calls = [
        lambda: checkpoint.average(paths),
        lambda: checkpoint.write_average("out/", paths),
        lambda: checkpoint.soup(paths, lambda _: 0),
    ]
    if "/" not in name:
        calls.append(lambda: checkpoint.average([f"{path}/model.safetensors" for path in paths]))
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()


def test_scales_that_are_stored_with_the_factors():
    for n in (1, 3):
        save_file({"q.lora_up.weight": np.ones(1), "q.alpha": np.array(n, "f4")}, f"kohya{n}")
        metadata = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": n})}
        save_file({"w": np.ones(1)}, f"diffusers{n}", metadata)
    for name in ("kohya", "diffusers"):
        with pytest.raises(ValueError, match="alpha' is 1.* but 3"):
            checkpoint.average([f"{name}1", f"{name}3"])


def test_other_differences_warn_and_bookkeeping_does_not():
    def files(n, theta):
        config = {"transformers_version": f"{n}", "_name_or_path": f"{n}", "rope": {"theta": theta}}
        adapter = {"target_modules": ["q", "v"][:: 2 - n], "peft_version": f"{n}"}
        words = "\ufeffa\r\nb\r\n" if n == 1 else "a\nb"
        text = json.dumps(config, indent=n).encode("utf-16" if n == 1 else "utf-8")
        return {
            "model.safetensors": n,
            "config.json": text,
            "adapter_config.json": adapter,
            "vocab.txt": words,
        }

    checkpoint.average(pair(lambda n: files(n, 1)))
    with pytest.warns(UserWarning, match=r"config.json at 'rope/theta' \(checkpoint-1/config.json"):
        checkpoint.average(pair(lambda n: files(n, n)))


@pytest.mark.parametrize("chosen", [["run", "--last=1"], ["run/checkpoint-3"]])
@pytest.mark.parametrize("file", ["checkpoint-1/model.safetensors", "checkpoint-3/LICENSE"])
def test_no_file_of_any_checkpoint_of_the_run_is_written_over(capsys, chosen, file):
    for n in (1, 3):
        folder(f"run/checkpoint-{n}", {"model.safetensors": n, "LICENSE": "text"})
    before = contents("run")
    assert main(["average", *chosen, "-o", f"run/{file}"]) == 1
    assert (
        main(
            ["rebuild", "run", "--decay=0", "--step=1", "-o", "run/checkpoint-3/model.safetensors"]
        )
        == 1
    )
    assert capsys.readouterr().err.count("lies in one") == 2
    assert contents("run") == before


@pytest.mark.parametrize(
    ("inputs", "chosen"),
    [
        ("exp1/checkpoint-{}/model.safetensors", "runs/exp1 --last 2"),
        ("0/checkpoint-{}/model.safetensors", "runs/0 --last 2"),
        ("0/model_{}.safetensors", "runs/0 --last 2"),
        ("exp{}/final.safetensors", "runs/exp1/final.safetensors runs/exp3/final.safetensors"),
        ("exp{}/best/model.safetensors", "runs/exp1/best runs/exp3/best"),
    ],
)
def test_a_numbered_experiment_is_not_taken_for_a_step(inputs, chosen):
    folder("runs", {inputs.format(n): n for n in (1, 3)})
    output = f"runs/{inputs.format(1).partition('/')[0]}/mean.safetensors"
    for _ in ("new", "replaced"):
        assert main(["average", *chosen.split(), "-o", output]) == 0
        assert checkpoint.load(output)["w"][0] == 2


@pytest.mark.parametrize("part", ["ep{}/model.safetensors", "step_{}/ema.safetensors"])
def test_naming_one_file_of_a_step_still_protects_the_other_steps(part):
    folder("run", {part.format(n): n for n in (1, 3)})
    with pytest.raises(ValueError, match="one of the run's checkpoints"):
        checkpoint.write_average(f"run/{part.format(1)}", [f"run/{part.format(3)}"])
    assert checkpoint.load(f"run/{part.format(1)}")["w"][0] == 1


@pytest.mark.parametrize("order", [1, -1])
def test_the_other_steps_are_protected_in_any_order_of_the_inputs(order):
    folder("run/step_1", {"ema.safetensors": 1})
    folder("run/step_3", {"ema.safetensors": 3, "ema2.safetensors": 3})
    inputs = ["run/step_3/ema.safetensors", "run/step_3/ema2.safetensors"][::order]
    with pytest.raises(ValueError, match="one of the run's checkpoints"):
        checkpoint.write_average("run/step_1/ema.safetensors", inputs)


def test_a_new_file_may_go_beside_its_inputs():
    folder("runs/0", {"best.safetensors": 1, "last.safetensors": 3})
    inputs = ["runs/0/best.safetensors", "runs/0/last.safetensors"]
    checkpoint.write_average("runs/0/mean.safetensors", inputs)
    assert checkpoint.load("runs/0/mean.safetensors")["w"][0] == 2


def test_parts_with_numbers_for_names_and_hidden_files_are_kept():
    def files(n):
        return {
            "model.safetensors": n,
            "2024/adapter_model.safetensors": n,
            "iter1/x.json": {},
            "7": "x",
            ".gitattributes": "x",
        }

    paths = pair(
        lambda n: files(n) | {".DS_Store": "x", "._model.safetensors": "x", ".cache/x": "x"}
    )
    checkpoint.write_average("out", paths, format="same")
    assert contents("out") == contents(folder("expected", files(2)))


@pytest.mark.parametrize(
    "names", [("model.safetensors", "model.npz"), ("agent_0.npz", "agent_1.npz")]
)
def test_every_readable_file_of_a_step_is_averaged(names):
    for n in (1, 3):
        for name in names:
            checkpoint.save(f"{n}", {"w": np.float32([n])})
            checkpoint.write_average(f"run/step_{n}/{name}", [f"{n}"])
    assert main(["average", "run", "--all", "--format=same", "-o", "out"]) == 0
    assert [checkpoint.load(f"out/{name}")["w"] for name in names] == [2, 2]


@pytest.mark.parametrize("name", ["model.safetensors", "adapters.safetensors"])
def test_a_plain_name_gives_a_folder_that_loads(name):
    config = "config.json" if name.startswith("model") else "adapter_config.json"
    paths = pair(lambda n: {name: n, config: "{}"})
    assert main(["average", *paths, "-o", "out"]) == 0
    assert contents("out") == {name: 2, config: b"{}"}


def test_force_spares_a_file_that_the_user_edited(capsys):
    paths = pair(lambda n: {"model.safetensors": n, "config.json": {"a": 1}})
    command = ["average", *paths, "-o", "out/", "--force"]
    assert main(command) == main(command) == 0
    pathlib.Path("out/config.json").write_text('{"a": 2}')
    assert main(command) == 1
    assert contents("out")["config.json"] == b'{"a": 2}'


def test_a_key_that_only_one_config_has_is_no_difference():
    paths = pair(lambda n: {"model.safetensors": n, "config.json": {"a": 1, f"new_{n}": 1}})
    assert checkpoint.average(paths)["w"][0] == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", "[" * 300 + "]" * 300),
        ("config.json", {"id2label": [1]}),
        ("tokenizer.json", {"model": 3}),
        ("tokenizer.json", {"added_tokens": [1]}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": None}}),
        ("adapter_config.json", {"r": "8"}),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_side_file_of_the_wrong_form_is_named(name, content):
    paths = pair(lambda n: {"model.safetensors": n, name: content if n == 1 else {}})
    with pytest.raises(ValueError, match=name):
        checkpoint.write_average("out/", paths)
