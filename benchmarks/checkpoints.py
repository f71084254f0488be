"""Whole commands that average four bfloat16 checkpoints of 1 GB, timed in turn.

It needs 12 GB of disk. mergekit is timed if `mergekit-yaml` is on the PATH.
"""

import argparse
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from benchmarks.timing import print_machine, print_table, ratio

WIDTH, HIDDEN, LAYERS, WORDS = 2048, 5632, 7, 32_000
OURS = "import sys, ema_jax.cli; sys.exit(ema_jax.cli.main())"
BARE = """
import glob, os
inputs = [open(name, "rb", 0) for name in glob.glob("hf/*/model.safetensors")]
piece = memoryview(bytearray(1 << 22))
with open("out", "wb", 0) as output:
    while size := max(file.readinto(piece) for file in inputs):
        output.write(piece[:size])
    os.fsync(output.fileno())
"""
BY_HAND = """
import os, jax, orbax.checkpoint as ocp
with ocp.StandardCheckpointer() as checkpointer:
    trees = [checkpointer.restore(os.path.abspath(f"orbax/{step}")) for step in range(4)]
    mean = jax.tree.map(lambda *x: (sum(y.astype("f4") for y in x) / 4).astype(x[0].dtype), *trees)
    checkpointer.save(os.path.abspath("out"), mean)
"""
# A process of its own, since a child's peak memory starts at its parent's.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def shapes() -> dict[str, tuple[int, ...]]:
    """A Llama of 491M weights."""
    layer = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"}
    layer |= {f"mlp.{x}_proj": (HIDDEN, WIDTH) for x in ("gate", "up")}
    layer |= {"mlp.down_proj": (WIDTH, HIDDEN)}
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    found = {f"model.layers.{n}.{key}": x for n in range(LAYERS) for key, x in layer.items()}
    found |= dict.fromkeys(["model.embed_tokens", "lm_head"], (WORDS, WIDTH))
    return {f"{key}.weight": x for key, x in (found | {"model.norm": (WIDTH,)}).items()}


def write_inputs(folder: pathlib.Path) -> None:
    noise = np.random.default_rng(0).normal(0, 0.02, WORDS * WIDTH + 4).astype(jnp.bfloat16)
    config = dict(architectures=["LlamaForCausalLM"], model_type="llama", vocab_size=WORDS)
    config |= dict(hidden_size=WIDTH, intermediate_size=HIDDEN, num_hidden_layers=LAYERS)
    for step in range(4):
        tree = {key: noise[step:][: np.prod(x)].reshape(x) for key, x in shapes().items()}
        (model := folder / f"hf/checkpoint-{step}").mkdir(parents=True)
        (model / "config.json").write_text(json.dumps(config))
        safetensors.numpy.save_file(tree, model / "model.safetensors", {"format": "pt"})
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"orbax/{step}", tree)
    models = [dict(model=f"{folder}/hf/checkpoint-{n}", parameters={"weight": 1}) for n in range(4)]
    merge = dict(models=models, merge_method="linear", dtype="bfloat16")
    (folder / "merge.yaml").write_text(json.dumps(merge))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, python = parser.parse_args().rounds, [sys.executable, "-c"]
    average = [*python, OURS, "average", "--last=4", "--output=out"]
    commands = {
        "Bare reading and writing": [*python, BARE],
        "Our start-up": [*python, OURS, "--help"],
        "Ours, safetensors": [*average, "hf"],
        "mergekit": ["mergekit-yaml", "merge.yaml", "out", "--no-copy-tokenizer", "--quiet"],
        "Ours, Orbax": [*average, "orbax", "--format=orbax"],
        "Orbax and jax.tree.map": [*python, BY_HAND],
    }
    commands = {name: command for name, command in commands.items() if shutil.which(command[0])}
    runs: dict[str, list[list[float]]] = {name: [] for name in commands}
    os.environ["HF_HUB_OFFLINE"] = "1"  # mergekit would ask the hub about its inputs.
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(pathlib.Path(folder))
        for _ in range(rounds):
            for name, command in commands.items():
                subprocess.run("rm -rf out; sync", shell=True, cwd=folder, check=True)
                printed = subprocess.check_output([*python, MEASURE, *command], cwd=folder)
                runs[name].append([*map(float, printed.split())])
    seconds = {name: np.array(each)[:, 0] for name, each in runs.items()}
    rows = [
        (name, f"{np.median(seconds[name]):.1f}", f"{np.max(each, 0)[1] / 1e9:.2f}")
        for name, each in runs.items()
    ]
    print_table(("Command", "Seconds", "Peak GB"), rows)
    ours, bare = seconds["Ours, safetensors"], seconds["Bare reading and writing"]
    print("Without start-up / bare:", ratio(ours - seconds["Our start-up"], bare))
    if "mergekit" in seconds:
        print("Ours / mergekit:", ratio(ours, seconds["mergekit"]))
    print(
        "Orbax, ours / by hand:", ratio(seconds["Ours, Orbax"], seconds["Orbax and jax.tree.map"])
    )


if __name__ == "__main__":
    main()
