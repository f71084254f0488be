"""Each format's own library: saving a train state with it, and loading one back.

`load` gives `(weights, optimizer state)`, each a list of arrays.
"""

import functools
import json
import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import tensorstore as ts
from flax import serialization, traverse_util


def values(seed, shape, dtype="f4"):
    return np.array(np.random.default_rng(seed).uniform(1, 2, shape), dtype)


def state(seed):
    def weights(seed):
        return {"bias": values(seed, 3, jnp.bfloat16), "kernel": values(seed, (5, 3))}

    moments = {"count": np.array(seed, "i4"), "mu": weights(seed + 50), "nu": weights(seed + 99)}
    return {"opt_state": moments, "params": weights(seed), "step": np.array(seed, "i4")}


def flat(tree, separator="/"):
    return traverse_util.flatten_dict(tree, sep=separator)


def nested(arrays, separator="/"):
    return traverse_util.unflatten_dict(dict(arrays), sep=separator)


def split(tree):
    return jax.tree.leaves(tree["params"]), jax.tree.leaves(tree["opt_state"])


class Library:
    suffix = ""

    def save(self, path, seed):
        self.write(pathlib.Path(path).absolute(), state(seed))

    def load(self, path):
        return split(self.read(pathlib.Path(path).absolute()))


class Safetensors(Library):
    suffix = ".safetensors"

    def write(self, path, tree):
        safetensors.numpy.save_file(flat(tree), path)

    def read(self, path):
        return nested(safetensors.numpy.load_file(path))


class Msgpack(Library):
    suffix = ".msgpack"

    def write(self, path, tree):
        path.write_bytes(serialization.msgpack_serialize(tree))

    def read(self, path):
        return serialization.msgpack_restore(path.read_bytes())


class Npz(Library):
    suffix = ".npz"

    def write(self, path, tree):
        np.savez(path, **flat(tree))

    def read(self, path):
        with np.load(path) as file:
            return nested(
                {k: x.view(jnp.bfloat16) if x.dtype == "V2" else x for k, x in file.items()}
            )


class CompressedFortranNpz(Npz):
    def write(self, path, tree):
        np.savez_compressed(path, **{k: np.array(x, order="F") for k, x in flat(tree).items()})


class Orbax(Library):
    options = ()

    def write(self, path, tree):
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**dict(self.options))) as checkpointer:
            checkpointer.save(path, tree)

    def read(self, path):
        with ocp.PyTreeCheckpointer() as checkpointer:
            return checkpointer.restore(path)


class OrbaxZarr3Files(Orbax):
    options = ("use_zarr3", True), ("use_ocdbt", False)


class OrbaxStep(Library):
    def write(self, path, tree):
        items = {key: ocp.args.PyTreeSave(tree[key]) for key in ("params", "opt_state")}
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(path, ocp.args.Composite(**items, data=ocp.args.JsonSave({"at": 1})))

    def read(self, path):
        items = {key: ocp.args.PyTreeRestore() for key in ("params", "opt_state")}
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            tree = checkpointer.restore(
                path, ocp.args.Composite(**items, data=ocp.args.JsonRestore())
            )
        assert tree["data"] == {"at": 1}
        return tree


class Zarr(Library):
    driver, metadata, separator = "zarr", ".zarray", "~"

    def open(self, folder, **options):
        spec = {"driver": self.driver, "kvstore": {"driver": "file", "path": str(folder)}}
        return ts.open(spec, **options).result()

    def write(self, path, tree):
        for name, x in flat(tree, self.separator).items():
            self.open(path / name, create=True, shape=x.shape, dtype=x.dtype)[...] = x

    def read(self, path):
        folders = [file.parent for file in path.rglob(self.metadata)]
        names = [str(folder.relative_to(path)).replace("~", "/") for folder in folders]
        return nested(zip(names, (self.open(x).read().result() for x in folders), strict=True))


class NestedZarr3(Zarr):
    driver, metadata, separator = "zarr3", "zarr.json", "/"


class Folder(Library):
    """`step_N/state`, beside a file of notes."""

    def write(self, path, tree):
        Orbax().write(path / "state", tree)
        (path / "notes.txt").write_text("kept")

    def read(self, path):
        assert (path / "notes.txt").read_text() == "kept"
        return Orbax().read(path / "state")


class Equinox(Library):
    """Its arrays have no names, so there is no telling an optimizer's from the weights."""

    suffix = ".eqx"

    def save(self, path, seed):
        with open(path, "wb") as file:
            file.write(json.dumps({"width": 3}).encode() + b"\n")
            eqx.tree_serialise_leaves(file, self.model(seed))

    def model(self, seed):
        return jax.tree.map(jnp.asarray, state(seed)["params"]), jax.nn.relu

    def load(self, path):
        with open(path, "rb") as file:
            assert json.loads(file.readline()) == {"width": 3}
            return jax.tree.leaves(eqx.tree_deserialise_leaves(file, self.model(0))[0]), []


@functools.cache
def keras_model():
    import keras

    layers = [keras.layers.Dense(3), keras.layers.Dense(2, dtype="bfloat16")]
    model = keras.Sequential([keras.Input((5,)), *layers])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


class KerasWeights(Library):
    suffix = ".weights.h5"

    def save(self, path, seed):
        model = keras_model()
        for n, variable in enumerate([*model.weights, *model.optimizer.variables]):
            variable.assign(values(100 * seed + n, variable.shape).astype(variable.dtype))
        self.write(model, path)

    def write(self, model, path):
        model.save_weights(path)

    def read(self, path):
        keras_model().load_weights(path)
        return keras_model()

    def load(self, path):
        model = self.read(path)
        return model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]


class KerasModel(KerasWeights):
    suffix = ".keras"

    def write(self, model, path):
        model.save(path)

    def read(self, path):
        import keras

        return keras.saving.load_model(path)


# By the name of the format that reads them.
LIBRARIES = {
    "safetensors": [Safetensors()],
    "msgpack": [Msgpack()],
    "npz": [Npz(), CompressedFortranNpz()],
    "orbax": [Orbax(), OrbaxZarr3Files()],
    "orbax step": [OrbaxStep()],
    "zarr": [Zarr(), NestedZarr3()],
    "folder": [Folder()],
    "eqx": [Equinox()],
    "h5": [KerasWeights()],
    "keras": [KerasModel()],
}
