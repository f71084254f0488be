"""Adapters of separate runs are stacked or refused. `huggingface/` loads a stack with PEFT."""

import json
import pathlib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ema_jax import checkpoint
from ema_jax.cli import main
from tests.checkpoints import advice, folder

A, B = (f"base_model.model.h.q.lora_{letter}.weight" for letter in "AB")


def adapter(name, seed, r=2, **options):
    config = {"peft_type": "LORA", "r": r, "lora_alpha": 4} | options
    folder(name, {"adapter_config.json": config})
    rng = np.random.default_rng(seed)
    arrays = {A: rng.normal(size=(r, 5)), B: rng.normal(size=(3, r)), "head": rng.normal(size=2)}
    save_file(arrays, f"{name}/adapter_model.safetensors")
    return arrays


@pytest.mark.parametrize("names", ["a b c", "lora_1 lora_2 lora_3", "42 43 44"])
@pytest.mark.parametrize("file", ["", "/adapter_model.safetensors"])
def test_a_stack_is_the_mean_of_the_merged_models(names, file):
    names = names.split()
    inputs = [
        adapter(names[0], 0),
        adapter(names[1], 1, r=4, use_rslora=True),
        adapter(names[2], 2, r=1, alpha_pattern={"q": 3}),
    ]
    checkpoint.write_average("out/", [name + file for name in names], [1, 2, 5])
    found = load_file("out/adapter_model.safetensors")
    config = json.loads(pathlib.Path("out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["alpha_pattern"]) == (7, 7, {})
    merged = [scale * x[B] @ x[A] for scale, x in zip([2, 2, 3], inputs, strict=True)]
    np.testing.assert_allclose(found[B] @ found[A], np.average(merged, 0, [1, 2, 5]))
    np.testing.assert_allclose(found["head"], np.average([x["head"] for x in inputs], 0, [1, 2, 5]))


def test_within_one_run_the_factors_are_averaged():
    first, second = adapter("checkpoint-1", 0), adapter("checkpoint-2", 1)
    found = checkpoint.average(["checkpoint-1", "checkpoint-2"])
    np.testing.assert_allclose(found[A], (first[A] + second[A]) / 2, rtol=1e-6)


def test_a_stack_needs_a_folder(capsys):
    adapter("a", 0), adapter("b", 1)
    with pytest.raises(ValueError, match="name a folder"):
        checkpoint.average(["a", "b"])
    assert main(["average", "a", "b", *advice(capsys, "average a b -o x.npz".split(), "-o")]) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"peft_type": "ADALORA"},
        {"init_lora_weights": "pissa"},
        {"lora_bias": 1},
    ],
)
def test_what_cannot_be_stacked(options):
    adapter("a", 0, **options), adapter("b", 1)
    with pytest.raises(ValueError, match=f"a has.*{next(iter(options))}.*Merge each"):
        checkpoint.write_average("out/", ["a", "b"])


@pytest.mark.parametrize(
    "factors",
    [("q/lora_a", "q/lora_b"), ("q.lora_up.weight", "q.lora_down.weight"), ("lokr_w1", "lokr_w2")],
)
def test_other_adapters_of_separate_runs(factors):
    for name, values in {"a": (1, 1), "b": (3, 3), "shares_one": (1, 3)}.items():
        save_file({x: np.full((2, 2), y, "f4") for x, y in zip(factors, values, strict=True)}, name)
    with pytest.raises(ValueError, match="Merge each.*--include"):
        checkpoint.average(["a", "b"])
    assert checkpoint.average(["a", "b"], include="*")
    assert checkpoint.average(["a", "shares_one"])
