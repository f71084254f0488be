"""Hugging Face's libraries each save a tiny run, and load our average of it.

They need PyTorch, so CI gives them an environment of their own. Nothing is downloaded.
"""

import os
import pathlib

import numpy as np
import pytest

from ema_jax.cli import main

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]

# Their warnings are not ours to mend. The command prints its own, where `average` looks for them.
pytestmark = [pytest.mark.huggingface, pytest.mark.filterwarnings("default")]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def average(capsys):
    def run(arguments, status=0):
        capsys.readouterr()
        assert main(["average", *arguments.split()]) == status
        return capsys.readouterr().err

    return run


def weights(model):
    return {key: x.detach().double().numpy().copy() for key, x in model.state_dict().items()}


def assert_is_mean(model, history):
    found = weights(model)
    assert found.keys() == history[0].keys()
    assert any((history[0][key] != history[-1][key]).any() for key in found)
    for key, x in found.items():
        mean = np.mean([each[key] for each in history], 0)
        np.testing.assert_array_equal(x, np.float32(mean), err_msg=key)


def nudge(model):
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1e-2 * torch.randn_like(parameter)


def tokenizer(*added):
    import transformers

    result = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    result.add_tokens(list(added))
    return result


def language_model():
    import transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config)


def trainer(model, steps):
    import transformers

    data = [{"input_ids": [5, 6, n], "labels": [5, 6, n]} for n in range(8)]
    arguments = transformers.TrainingArguments(
        "run",
        max_steps=steps,
        learning_rate=1e-2,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        metric_for_best_model="loss",
        use_cpu=True,
        report_to=[],
    )
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer()
    )


def test_the_trainer(average):
    import transformers

    trainer(language_model(), 6).train()
    load = transformers.AutoModelForCausalLM.from_pretrained
    history = [weights(load(f"run/checkpoint-{step}")) for step in (4, 6)]

    assert average("run --best 2 -o published/") == ""
    assert_is_mean(load("published"), history)
    assert transformers.AutoTokenizer.from_pretrained("published").encode("a b") == [2, 5, 6, 3]
    assert not {"optimizer.pt", "trainer_state.json"} & set(os.listdir("published"))

    assert average("run --last 2 --format same -o resumable") == ""
    assert_is_mean(load("resumable"), history)
    assert trainer(language_model(), 8).train("resumable").global_step == 8

    assert average("run --last 2 --dtype bfloat16 -o narrow/") == ""
    assert str(load("narrow").dtype) == "torch.bfloat16"


def test_shards_templates_and_tokens(average):
    import transformers

    model, history = language_model(), []
    for name, added in (("a", "xy"), ("b", "xy"), ("other", "yx")):
        nudge(model)
        history.append(weights(model))
        model.save_pretrained(name, max_shard_size=2000)
        words = tokenizer(*added)
        words.chat_template = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
        words.save_pretrained(name)
    assert average("a b -o out") == ""
    assert_is_mean(transformers.AutoModelForCausalLM.from_pretrained("out"), history[:2])
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template["tools"] == "{{ 2 }}"
    assert "id of the token 'x'" in average("a other -o refused", status=1)


def test_peft_with_two_adapters(average):
    import peft

    def config(**options):
        options = {"r": 4, "lora_alpha": 8, "fan_in_fan_out": True} | options
        return peft.LoraConfig(
            target_modules=["c_attn", "c_fc"], init_lora_weights=False, **options
        )

    model, history = peft.get_peft_model(language_model(), config()), []
    model.add_adapter("second", config())
    for name in ("checkpoint-1", "checkpoint-2"):
        nudge(model.base_model.model.transformer.h[0].attn.c_attn.lora_B)
        history.append(weights(model))
        model.save_pretrained(name)
    assert average("checkpoint-1 checkpoint-2 -o out/") == ""
    loaded = peft.PeftModel.from_pretrained(language_model(), "out")
    loaded.load_adapter("out/second", "second")
    assert_is_mean(loaded, history)

    merged = []
    others = (
        {"r": 2, "use_rslora": True},
        {"rank_pattern": {"c_fc": 3}, "alpha_pattern": {"c_fc": 1}},
    )
    for name, options in zip("abc", ({}, *others), strict=True):
        model = peft.get_peft_model(language_model(), config(**options))
        nudge(model.base_model.model.transformer.h[0].attn.c_attn.lora_B)
        model.save_pretrained(name)
        merged.append(weights(model.merge_and_unload()))
    assert average("a b c -o soup/") == ""
    for key, found in weights(
        peft.PeftModel.from_pretrained(language_model(), "soup").merge_and_unload()
    ).items():
        np.testing.assert_allclose(found, np.mean([x[key] for x in merged], 0), atol=1e-5)

    peft.get_peft_model(language_model(), config(use_dora=True)).save_pretrained("dora")
    assert "Merge each" in average("a dora -o refused/", status=1)


@pytest.mark.parametrize("kind", ["LoHa", "LoKr"])
def test_pefts_other_products_are_refused(average, kind):
    import peft
    import torch

    for name in "ab":
        config = getattr(peft, f"{kind}Config")(r=2, target_modules=["0"], init_weights=False)
        peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), config).save_pretrained(
            name
        )
    assert "Merge each adapter" in average("a b -o out/", status=1)


def test_sentence_transformers(average):
    import sentence_transformers
    import transformers
    from sentence_transformers import models

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    modules = [models.Transformer("bert"), models.Pooling(8, "cls"), models.Dense(8, 4)]
    model, history = sentence_transformers.SentenceTransformer(modules=modules, device="cpu"), []
    for name in "ab":
        nudge(model)
        history.append(weights(model))
        model.save(name, create_model_card=False)
    assert average("a b -o out/") == average("b b -o copy/") == ""
    assert_is_mean(sentence_transformers.SentenceTransformer("out"), history)
    copy = sentence_transformers.SentenceTransformer("copy")
    np.testing.assert_array_equal(copy.encode("a b c"), model.encode("a b c"))


def unet():
    import diffusers

    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
    return diffusers.UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, **blocks)


def test_a_diffusers_pipeline(average):
    import diffusers

    pipeline, history = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler(10)), []
    for name in "ab":
        nudge(pipeline.unet)
        history.append(weights(pipeline.unet))
        pipeline.save_pretrained(name)
        pipeline.save_pretrained(name, variant="fp16")
    assert "leaves out unet/diffusion_pytorch_model.fp16" in average("a b -o out/")
    loaded = diffusers.DiffusionPipeline.from_pretrained("out")
    assert_is_mean(loaded.unet, history)
    assert loaded.scheduler.config.num_train_timesteps == 10


def test_diffusers_own_ema(average):
    import diffusers

    model = unet()
    ema = diffusers.EMAModel(
        model.parameters(), 0.5, model_cls=type(model), model_config=model.config
    )
    for step in (1, 2, 3):
        nudge(model)
        ema.step(model.parameters())
        model.save_pretrained(f"run/checkpoint-{step}/unet")
        ema.save_pretrained(f"run/checkpoint-{step}/unet_ema")
    history = [weights(type(model).from_pretrained(f"run/checkpoint-{n}/unet_ema")) for n in (2, 3)]
    assert average("run --last 2 --ema --format same -o out") == ""
    for part in ("unet", "unet_ema"):
        assert_is_mean(type(model).from_pretrained(f"out/{part}"), history)


def test_accelerates_two_models(average):
    import accelerate
    import torch

    accelerator = accelerate.Accelerator(cpu=True)
    both = torch.nn.ModuleList(accelerator.prepare(torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)))
    accelerator.prepare(torch.optim.Adam(both.parameters()))
    history = []
    for step in (1, 2):
        nudge(both)
        history.append(weights(both))
        accelerator.save_state(f"run/step_{step}")
    assert average("run --all --format same -o out") == ""
    assert pathlib.Path("out/model_1.safetensors").exists()
    accelerator.load_state("out")
    assert_is_mean(both, history)
