"""Small checkpoints, written by their own libraries, and ways to read the results."""

import json
import pathlib
import pickle
import re
import shlex
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file

from ema_jax import checkpoint
from ema_jax.cli import main
from tests.reference import cpu_mesh


def layer(n, size=3):
    return {"kernel": np.full((size, 2), n, "f4"), "bias": np.full(2, n, "f4")}


def scalar(n):
    return np.array(n, "f4")


def net(n):
    return {"dense": layer(n), "head": layer(n, 4)}


def adam(n, like=net):
    return {"0": {"count": np.array(n), "mu": like(-n), "nu": like(-n)}}


def with_buffer(m, n, buffer):
    replay = {"obs": np.full((5, 2), buffer, "f4"), "size": n, "max_priority": scalar(n)}
    return {"params": net(m), "opt_state": adam(n), "step": n, "replay": replay}


def printed_json(capsys, *command):
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


COMMAND = [sys.executable, "-c", "import sys, ema_jax.cli; sys.exit(ema_jax.cli.main())"]


def files_of(path):
    path = pathlib.Path(path)
    found = [path] if path.is_file() else filter(pathlib.Path.is_file, path.rglob("*"))
    return {file.relative_to(path): file.read_bytes() for file in found}


def write(make, *ns):
    for n in ns or (1, 3):
        pathlib.Path(f"step_{n}").write_bytes(serialization.msgpack_serialize(make(n)))
    return [f"step_{n}" for n in ns or (1, 3)]


def same(make, **options):
    checkpoint.write_average("out", write(make), format="same", **options)
    return serialization.msgpack_restore(pathlib.Path("out").read_bytes())


def on_mesh(state, devices):
    mesh = cpu_mesh((devices,))
    return jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, P("data") if x.ndim else P())), state
    )


def saved(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


def composite(path, **items):
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        arguments = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        checkpointer.save(path, ocp.args.Composite(**arguments, config=ocp.args.JsonSave({"a": 1})))


def mean(trees):
    def of(*leaves):
        return np.array(np.mean(np.float64(jax.device_get(leaves)), 0), leaves[0].dtype)

    return jax.tree.map(of, *trees)


def model(n):
    return {
        "w": np.array([n, -np.inf], np.float32),
        "half": np.array(60000 + 32 * n, np.float16),  # Two of these overflow a float16 sum.
        "brain": np.full(2, n, jnp.bfloat16),
        "count": np.array(2**40 + n),
    }


def write_shards(folder, n, encoding="utf-8"):
    folder.mkdir()
    homes = {key: f"model-0000{1 + (key < 'h')}-of-00002.safetensors" for key in model(n)}
    for shard in set(homes.values()):
        tensors = {key: x for key, x in model(n).items() if homes[key] == shard}
        save_file(tensors, folder / shard, {"format": "pt"})
    index = json.dumps({"metadata": {"total_size": 22}, "weight_map": homes}, indent=1)
    (folder / "model.safetensors.index.json").write_text(index, encoding, newline="\r\n")


def folder(name, files):
    """A number stands for weights of that value."""
    for file, content in files.items():
        path = pathlib.Path(name, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            save_file({"w": np.full(2, content, np.float32)}, path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def pair(make):
    return [folder(f"checkpoint-{n}", make(n)) for n in (1, 3)]


def contents(name):
    files = (path for path in pathlib.Path(name).rglob("*") if path.is_file())
    return {
        str(x.relative_to(name)): load_file(x)["w"][0]
        if x.suffix == ".safetensors"
        else x.read_bytes()
        for x in files
    }


def resume_files(n):
    pickled = pickle.dumps(n)
    names = "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state_0.pth", "random_states_0.pkl"
    return dict.fromkeys([*names, "training_args.bin"], pickled) | {
        "optimizer.safetensors": n,
        "trainer_state.json": {"global_step": n},
    }


def restored(state, how, folder):
    if how == "orbax":
        return ocp.StandardCheckpointer().restore(saved(folder / "c", state))
    if how == "msgpack":
        return serialization.msgpack_restore(serialization.to_bytes(state))
    return state


def advice(capsys, command, flag):
    """The flag with its value, as the command's refusal gives it."""
    capsys.readouterr()
    assert main(command) == 1
    quoted_or_not = rf"{flag} ('[^']*'|[^ ]+?)(?=[,.]?( |$))"
    return shlex.split(re.search(quoted_or_not, capsys.readouterr().err.strip())[0])
