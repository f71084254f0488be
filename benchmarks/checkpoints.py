"""Whole commands that average checkpoints, timed in turn.

local    four bfloat16 models on disk. It needs 6 times their size in free space. mergekit is timed
         if `mergekit-yaml` is on the PATH.
orbax    four float32 Orbax steps of 1 GB, with --format same. The bare program decodes them all
         and encodes one with tensorstore, which is the real limit.
bucket   runs in an emulated bucket, with and without a delay for each request.
follow   its time and memory, over few and many checkpoints.
growth   the memory that many inputs of many arrays take.
"""

import argparse
import contextlib
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from benchmarks.bucket import Emulator, run_beside_emulator
from benchmarks.timing import print_machine, print_table, ratio

WIDTH, HIDDEN, WORDS = 2048, 5632, 32_000
LAYERS = {1: 7, 4: 36}  # By a model's size in GB.
DELAY, BANDWIDTH = 0.05, 100e6  # Seconds a request, and bytes a second on each connection.
PYTHON = [sys.executable, "-c"]
OURS = [*PYTHON, "import sys, ema_jax.cli; sys.exit(ema_jax.cli.main())"]
BARE = """
import glob, os
inputs = [open(name, "rb", 0) for name in glob.glob("hf/*/model.safetensors")]
piece = memoryview(bytearray(1 << 22))
with open("out", "wb", 0) as output:
    while size := max(file.readinto(piece) for file in inputs):
        output.write(piece[:size])
    os.fsync(output.fileno())
"""
RECODING = """
import os, tensorstore as ts
for name in (f"w{n}" for n in range(15)):
    bases = [f"file://{os.path.abspath(f'orbax/{step}')}" for step in range(4)]
    stores = [dict(driver="ocdbt", base=base, path=name) for base in bases]
    arrays = [ts.open(dict(driver="zarr", kvstore=store)).result() for store in stores]
    *_, values = [reading.result() for reading in [array.read() for array in arrays]]
    spec = dict(driver="zarr", kvstore=dict(driver="file", path=f"out/{name}"))
    ts.open(spec, create=True, schema=arrays[-1].schema).result().write(values).result()
"""
BY_HAND = """
import os, jax, orbax.checkpoint as ocp
with ocp.StandardCheckpointer() as checkpointer:
    trees = [checkpointer.restore(os.path.abspath(f"orbax/{step}")) for step in range(4)]
    mean = jax.tree.map(lambda *x: sum(x) / 4, *trees)
    checkpointer.save(os.path.abspath("out"), mean)
"""
# A process of its own, since a child's peak memory starts at its parent's.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def measured(command: Sequence[str]) -> tuple[float, float]:
    """Its seconds and peak bytes."""
    subprocess.run("rm -rf out; sync", shell=True, check=True)
    seconds, peak = subprocess.check_output([*PYTHON, MEASURE, *command]).split()
    return float(seconds), float(peak)


def save_safetensors(path: str, tree: dict[str, np.ndarray]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    safetensors.numpy.save_file(tree, path, {"format": "pt"})


def save_orbax(path: str, tree: dict[str, np.ndarray], chunk_bytes: int | None = None) -> None:
    arguments = dict.fromkeys(tree, ocp.SaveArgs(chunk_byte_size=chunk_bytes))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(os.path.abspath(path), tree, save_args=arguments)


def llama(layers: int, step: int) -> dict[str, np.ndarray]:
    layer = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"}
    layer |= {f"mlp.{x}_proj": (HIDDEN, WIDTH) for x in ("gate", "up")}
    layer |= {"mlp.down_proj": (WIDTH, HIDDEN)}
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    shapes = {f"model.layers.{n}.{key}": x for n in range(layers) for key, x in layer.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (WORDS, WIDTH))
    shapes |= {"model.norm": (WIDTH,)}
    noise = np.random.default_rng(step).normal(0, 0.02, WORDS * WIDTH).astype(jnp.bfloat16)
    return {f"{key}.weight": noise[: np.prod(x)].reshape(x) for key, x in shapes.items()}


def local(rounds: int, gigabytes: int) -> None:
    config = dict(architectures=["LlamaForCausalLM"], model_type="llama", vocab_size=WORDS)
    config |= dict(hidden_size=WIDTH, intermediate_size=HIDDEN, num_hidden_layers=LAYERS[gigabytes])
    folders = [os.path.abspath(f"hf/checkpoint-{step}") for step in range(4)]
    for step, folder in enumerate(folders):
        tree = llama(LAYERS[gigabytes], step)
        save_safetensors(f"{folder}/model.safetensors", tree)
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
    models = [dict(model=folder, parameters={"weight": 1}) for folder in folders]
    merge = dict(models=models, merge_method="linear", dtype="bfloat16")
    pathlib.Path("merge.yaml").write_text(json.dumps(merge))

    others = {}
    if shutil.which("mergekit-yaml"):
        os.environ["HF_HUB_OFFLINE"] = "1"  # mergekit would ask the hub about its inputs.
        options = ["--no-copy-tokenizer", "--quiet"]
        others["mergekit"] = ["mergekit-yaml", "merge.yaml", "out", *options]
    compare(["hf"], BARE, others, rounds)


def orbax(rounds: int) -> None:
    for step in range(4):
        rng = np.random.default_rng(step)
        tree = {f"w{n}": rng.standard_normal((4096, 4096), "f4") * 0.02 for n in range(15)}
        save_orbax(f"orbax/{step}", tree)
    others = {"Orbax and jax.tree.map": [*PYTHON, BY_HAND]}
    compare(["orbax", "--format=same"], RECODING, others, rounds)


def compare(flags: list[str], bare: str, others: dict[str, list[str]], rounds: int) -> None:
    commands = {
        "Bare reading and writing": [*PYTHON, bare],
        "Our start-up": [*OURS, "--help"],
        "Ours": [*OURS, "average", "--all", "--output=out", *flags],
        **others,
    }
    measured(commands["Bare reading and writing"])  # So that all start from a warm page cache.
    runs = np.array([[measured(command) for command in commands.values()] for _ in range(rounds)])
    seconds = dict(zip(commands, runs[:, :, 0].T, strict=True))
    rows = zip(commands, np.median(runs[:, :, 0], 0), runs[:, :, 1].max(0) / 1e9, strict=True)
    print_table(
        ("Command", "Seconds", "Peak GB"), [(x, f"{s:.2f}", f"{m:.2f}") for x, s, m in rows]
    )
    work = seconds["Ours"] - seconds["Our start-up"]
    print("Without start-up / bare:", ratio(work, seconds["Bare reading and writing"]))
    for name in others:
        print(f"Ours / {name}:", ratio(seconds["Ours"], seconds[name]))


def follow() -> None:
    rows = []
    tree = {f"w{n}": np.full(1 << 18, n, jnp.bfloat16) for n in range(8)}
    for count in (25, 200):
        for step in range(count):
            save_safetensors(f"{count}/checkpoint-{step}/model.safetensors", tree)
        start_up, _ = measured([*OURS, "--help"])
        seconds, peak = measured([*OURS, "follow", str(count), "--once", "--output=out"])
        rows.append((count, f"{(seconds - start_up) / count * 1e3:.0f}", f"{peak / 1e9:.3f}"))
    print_table(("Checkpoints of 4 MB", "Milliseconds for each", "Peak GB"), rows)


def bucket(rounds: int) -> None:
    rng = np.random.default_rng(0)
    for step in range(8):
        small = {f"layer{n}": rng.normal(size=270).astype("f4") for n in range(300)}
        save_safetensors(f"small/safetensors/{step}.safetensors", small)
        save_orbax(f"small/orbax/{step}", small)
    for step in range(4):
        large = {f"w{n}": rng.normal(0, 0.02, (4096, 4096)).astype(jnp.bfloat16) for n in range(8)}
        save_safetensors(f"large/safetensors/{step}.safetensors", large)
        save_orbax(f"large/orbax/{step}", large, chunk_bytes=2 << 20)
        save_orbax(f"large/orbax_32MB_chunks/{step}", large)

    rows = []
    with Emulator() as emulator:
        emulator.upload("small")
        emulator.upload("large")
        emulator.bandwidth = BANDWIDTH
        for run in [
            *sorted(pathlib.Path().glob("small/*")),
            *sorted(pathlib.Path().glob("large/*")),
        ]:
            command = [*OURS, "average", f"gs://bucket/{run}", "--all", "--output=out"]
            runs = []
            for emulator.delay in [0, DELAY] * rounds:
                emulator.reset()
                runs.append(measured(command))
            seconds, peaks = np.array(runs).T
            without, delayed = seconds[::2], seconds[1::2]
            times = (
                f"{np.median(without):.1f}",
                f"{np.median(delayed):.1f}",
                ratio(delayed, without),
            )
            counts = emulator.requests, emulator.most_in_flight
            rows.append((run, *counts, *times, f"{peaks.max() / 1e9:.2f}"))
    header = "Run", "Requests", "Most in flight", "Seconds", "With the delay", "Ratio", "Peak GB"
    print_table(header, rows)


def growth() -> None:
    rows = []
    for name, inputs, arrays in (("safetensors", 32, 50_000), ("orbax", 300, 300)):
        tree = {f"model.layers.{n}.weight": np.full(4, n, "f4") for n in range(arrays)}
        if name == "orbax":
            save_orbax(f"{name}/0", tree)
        else:
            save_safetensors(f"{name}/0/model.safetensors", tree)
        for step in range(1, inputs):
            shutil.copytree(f"{name}/0", f"{name}/{step}")
        for flags in (["--last=1"], ["--all"], ["--all", "--format=same"]):
            seconds, peak = measured([*OURS, "average", name, *flags, "--output=out"])
            what = f"{inputs} {name} inputs of {arrays:,} arrays, {' '.join(flags)}"
            rows.append((what, f"{seconds:.1f}", f"{peak / 1e9:.2f}"))
    print_table(("Inputs", "Seconds", "Peak GB"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["local", "orbax", "bucket", "follow", "growth"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gigabytes", type=int, choices=LAYERS, default=1, help="of one model")
    parser.add_argument("--beside-emulator", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.beside_emulator:
        return bucket(arguments.rounds)
    print_machine()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.part == "local":
            local(arguments.rounds, arguments.gigabytes)
        elif arguments.part == "orbax":
            orbax(arguments.rounds)
        elif arguments.part == "follow":
            follow()
        elif arguments.part == "growth":
            growth()
        else:
            flags = [*sys.argv[1:], "--beside-emulator"]
            run_beside_emulator("benchmarks.checkpoints", *flags, folder=pathlib.Path(folder))


if __name__ == "__main__":
    main()
