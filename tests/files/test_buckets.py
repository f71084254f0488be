"""Everything that takes a path, against an emulator of a bucket on loopback.

Run as a module, this file starts the emulator. The clients read their addresses when imported.
"""

import os
import sys

import pytest

from benchmarks.bucket import Emulator, run_beside_emulator


def averages():
    import chex
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    from etils import epath
    from flax import serialization

    from ema_jax import checkpoint
    from ema_jax.cli import main
    from tests.models import make_state, trained

    states = [make_state()]
    with ocp.CheckpointManager("gs://bucket/run") as manager:
        for step in (1, 2, 3):
            states.append(trained(states[-1], 1))
            manager.save(step, args=ocp.args.StandardSave(states[-1]))
            manager.wait_until_finished()
            assert max(checkpoint.steps("gs://bucket/run")) == step
    epath.Path("gs://bucket/run/3/commit_success.txt").unlink()
    expected = jax.tree.map(lambda a, b: (a + b) / 2, states[1].variables, states[2].variables)
    for flags in ("orbax --format orbax", "a.safetensors", "a.safetensors", "folder/"):
        assert main(f"average gs://bucket/run --last 2 -o gs://bucket/out/{flags}".split()) == 0
        chex.assert_trees_all_equal(
            checkpoint.load(f"gs://bucket/out/{flags.split()[0]}"), expected
        )
    restored = ocp.StandardCheckpointer().restore("gs://bucket/out/orbax", expected)
    chex.assert_trees_all_equal(restored, expected)
    for output in ("gs://bucket/out/folder/", "gs://bucket/run/2/x"):
        assert main(["average", "gs://bucket/run/2", "-o", output]) == 1
    assert main(["inspect", "gs://bucket/run"]) == main(["inspect", "gs://bucket/out/folder"]) == 0
    chex.assert_trees_all_equal(checkpoint.load_ema("gs://bucket/run"), states[2].ema_params)
    assert main(["horizon", "--steps=9", "--decay=0.9", "--plot=gs://bucket/out/plot.png"]) == 0

    checkpoint.export("gs://bucket/out/model", states[2])
    resumed = checkpoint.resume("gs://bucket/out/model", states[0])
    chex.assert_trees_all_equal(resumed.ema_variables, states[2].ema_variables)
    epath.Path("gs://bucket/flax/checkpoint_1").write_bytes(serialization.to_bytes(states[1]))
    mixed = [*checkpoint.steps("gs://bucket/flax").values(), "gs://bucket/run/2"]
    chex.assert_trees_all_equal(checkpoint.average(mixed), expected)

    checkpoint.save("nan", jax.tree.map(lambda x: x * np.nan, expected))
    with pytest.raises(ValueError, match="NaN"):
        checkpoint.write_average("gs://bucket/out/bad", [*mixed, "nan"], format="orbax")
    names = {path.name for path in epath.Path("gs://bucket/out").iterdir()}
    assert not [name for name in names if name.startswith((".ema-jax", "bad"))], names


def snapshots():
    import jax.numpy as jnp

    from ema_jax import checkpoint, posthoc, schedules
    from ema_jax._files.storage.listing import Folder
    from ema_jax._files.storage.locations import location
    from ema_jax.cli import main

    folder, w = "gs://bucket/dims=[64,64]", jnp.zeros(2)
    with posthoc.Tracker(folder, [schedules.constant(0)]) as tracker:
        history = [tracker.transform.init(w)]
        for value in (1, 2, 3):
            history.append(tracker.transform.update(w + value, history[-1], w)[1])
            tracker.save(history[-1])
        assert posthoc.rebuild(folder, schedules.uniform()).params[0] == 2
        tracker.save(tracker.transform.update(w + 7, history[1], w)[1])  # A rollback.
    assert main(["rebuild", folder, "--swa", "1", "-o", "gs://bucket/swa.safetensors"]) == 0
    assert checkpoint.load("gs://bucket/swa.safetensors")[0] == 4
    (aside,) = Folder(location(f"{folder}/abandoned")).entries.values()
    assert posthoc.rebuild(aside.path, schedules.constant(0)).params[0] == 3


def callback():
    import chex

    from ema_jax.keras import Ema
    from tests.keras_models import FIT, new_model

    first, second = (Ema(prefix="gs://bucket/keras/run") for _ in range(2))
    new_model().fit(**FIT, callbacks=[first])
    second.set_model(new_model())
    chex.assert_trees_all_equal(second.ema_weights, first.ema_weights)


def few_requests(emulator):
    import numpy as np
    import orbax.checkpoint as ocp

    from ema_jax import checkpoint
    from ema_jax.cli import main

    noise = np.random.default_rng(0).normal(size=(300, 300)).astype("f4")
    for step in range(4):
        tree = {f"w{n}": row + step for n, row in enumerate(noise)}
        checkpoint.save(f"gs://bucket/files/{step}.safetensors", tree)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(os.path.abspath(f"orbax/{step}"), tree)
    emulator.upload("orbax")
    for run in ("files", "orbax"):
        emulator.reset()
        assert main(f"average gs://bucket/{run} --all -o {run}.safetensors".split()) == 0
        assert emulator.requests < 100, (run, emulator.requests)
        mean = checkpoint.load(f"{run}.safetensors")["w7"]
        np.testing.assert_allclose(mean, noise[7] + 1.5, atol=1e-6)


def replaced_inputs():
    import numpy as np

    from ema_jax import checkpoint
    from ema_jax._files.mix.mix import Mix

    def save(name, value):
        checkpoint.save(f"gs://bucket/live/{name}", {"w": np.full(1 << 20, value, "f4")})

    def replacing_once(*arguments):
        Mix._jobs = jobs
        save("a", 101)
        return jobs(*arguments)

    jobs = Mix._jobs
    paths = ["gs://bucket/live/a", "gs://bucket/live/b"]
    for call in (checkpoint.average, lambda x: checkpoint.write_average("gs://bucket/live/out", x)):
        save("a", 1)
        save("b", 3)
        Mix._jobs = replacing_once
        with pytest.raises(ValueError, match="live/a was replaced"):
            call(paths)
    with pytest.raises(FileNotFoundError):
        checkpoint.load("gs://bucket/live/out")


def errors(emulator):
    import gcsfs.retry
    import numpy as np

    from ema_jax import checkpoint
    from ema_jax._files.storage import bucket

    checkpoint.save("gs://bucket/errors/a", {"w": np.ones(1)})
    retriable, gcsfs.retry.is_retriable = gcsfs.retry.is_retriable, lambda _: False
    for emulator.refusal, kind, message in [
        ((401, "Invalid Credentials"), PermissionError, "gcloud auth"),
        ((403, "No access"), PermissionError, "gcloud auth"),
        ((503, "Backend Error"), OSError, "Backend Error.*Try again"),
        ((400, "Bucket is a requester pays bucket"), OSError, "FSSPEC_GS_REQUESTER_PAYS"),
    ]:
        with pytest.raises(kind, match=f"gs://bucket/errors/a.*{message}"):
            checkpoint.load("gs://bucket/errors/a")
    emulator.refusal = None
    gcsfs.retry.is_retriable = retriable

    os.environ["FSSPEC_GS_REQUESTER_PAYS"] = "payer"
    assert bucket._filesystem(-1).requester_pays == "payer"
    del os.environ["FSSPEC_GS_REQUESTER_PAYS"]


def other_kinds_of_bucket():
    """The emulator has neither, so this edits the listings to be as those buckets give them."""
    import numpy as np

    from ema_jax import checkpoint
    from ema_jax._files.storage import bucket

    def write(name):
        checkpoint.write_average(f"gs://bucket/kinds/{name}", ["w"], format="orbax")

    checkpoint.save("w", {"w": np.ones(1)})
    # A hierarchical namespace keeps folders that hold no object.
    bucket.filesystem().pipe_file("gs://bucket/kinds/hollow/w/", b"")
    write("hollow")
    assert checkpoint.load("gs://bucket/kinds/hollow")["w"] == 1

    listing = bucket.objects_under
    bucket.objects_under = lambda x: {
        k: v | {"storageClass": "RAPID"} for k, v in listing(x).items()
    }
    for call in (lambda: write("zonal"), lambda: checkpoint.load("gs://bucket/kinds/hollow")):
        with pytest.raises(ValueError, match="zonal bucket, where only single files"):
            call()

    # With customer-managed keys, a listing has no checksums.
    bucket.objects_under = lambda x: {k: v | {"crc32c": None} for k, v in listing(x).items()}
    write("keys")
    checkpoint.write_average("gs://bucket/kinds/folder/", ["w"])
    assert checkpoint.average(["gs://bucket/kinds/keys", "gs://bucket/kinds/folder"])["w"] == 1
    bucket.objects_under = listing


def stored_commit(emulator):
    """What a writer of release 0.4 leaves if it is killed as it commits."""
    import json
    import pathlib

    from ema_jax import checkpoint
    from ema_jax._files.storage import bucket

    samples = pathlib.Path(__file__).parents[1] / "formats/0.4"
    commit = (samples / "commit.json").read_bytes()
    draft = json.loads(commit)["draft"]
    left = {
        f"{draft[:-16]}commit": commit,
        f"{draft}/.ema-jax-lock": b"",
        f"{draft}/resumed/model.safetensors": (samples / "model/model.safetensors").read_bytes(),
    }
    for name, content in left.items():
        bucket.filesystem().pipe_file(f"gs://bucket/killed/{name}", content)
    with pytest.raises(ValueError, match="folder that exists"):
        checkpoint.write_average("gs://bucket/killed/resumed/", [samples / "average.npz"])
    assert checkpoint.load("gs://bucket/killed/resumed")["w"] == 2.5
    assert [x for x in emulator.objects() if "killed/" in x] == ["killed/resumed/model.safetensors"]


def commands(emulator):
    """`follow`, `search` and `--force`, with the run and the output on the bucket."""
    import pathlib

    import numpy as np

    from ema_jax import checkpoint
    from ema_jax.cli import main

    for step in (1, 2, 6):
        checkpoint.save(
            f"gs://bucket/job/checkpoint-{step}/model.safetensors", {"w": np.float32([step])}
        )
        assert main("follow gs://bucket/job -o gs://bucket/kept --once --decay 1".split()) == 0
    assert checkpoint.average(checkpoint.steps("gs://bucket/kept"))["w"] == 3
    assert len([name for name in emulator.objects() if name.startswith("kept/")]) == 3

    search = ["search", "gs://bucket/job", "--mode=min", "--eval=sh -c 'echo 1' {}"]
    assert main([*search, "-o", "gs://bucket/found/best/", "--log=gs://bucket/found/log"]) == 0
    assert checkpoint.load("gs://bucket/found/best")["w"] == 6
    assert main("average gs://bucket/job --all -o gs://bucket/found/best/ --force".split()) == 0
    assert checkpoint.load("gs://bucket/found/best")["w"] == 3
    found = {name for name in emulator.objects() if name.startswith("found/")}
    assert found == {"found/log", "found/best/model.safetensors"}

    os.chdir(pathlib.Path(__file__).parents[1] / "trainers")
    emulator.upload("levanter_ocdbt")
    command = "average gs://bucket/levanter_ocdbt --all --format same -o gs://bucket/lev/step-4"
    assert main(command.split()) == 0
    expected = checkpoint.average(checkpoint.steps("levanter_ocdbt"))["transformer"]["ln_f"]
    found = checkpoint.load("gs://bucket/lev/step-4")["transformer"]["ln_f"]
    np.testing.assert_array_equal(found["bias"], expected["bias"])


def every_format(emulator):
    import pathlib

    import numpy as np

    from ema_jax._files.storage.bucket import filesystem
    from ema_jax.cli import main
    from tests.libraries import LIBRARIES

    for name, (library, *_) in LIBRARIES.items():
        folder = pathlib.Path(name.replace(" ", "_"), "run")
        folder.mkdir(parents=True)
        paths = [folder / f"step_{step}{library.suffix}" for step in (1, 2)]
        for step, path in enumerate(paths, 1):
            library.save(path, step)
        for metadata in folder.rglob("_CHECKPOINT_METADATA"):  # As any Orbax does on a bucket.
            metadata.with_name("commit_success.txt").touch()
        emulator.upload(folder)
        output = folder.with_name(f"out{library.suffix}")
        assert (
            main(
                f"average gs://bucket/{folder} --all --format same -o gs://bucket/{output}".split()
            )
            == 0
        )
        filesystem().get(f"gs://bucket/{output}", str(output), recursive=True)
        first, second, mean = (library.load(path)[0][-1] for path in (*paths, output))
        np.testing.assert_array_equal(mean, np.float64([first, second]).mean(0).astype(mean.dtype))


def without_epaths_files():
    """With TensorFlow installed, epath's files lack `readinto`. So no call of epath's is used."""
    import numpy as np
    from etils import epath

    from ema_jax import checkpoint

    with epath.testing.mock_epath(
        **dict.fromkeys(["open", "exists", "isdir", "listdir"], pytest.fail)
    ):
        checkpoint.save("gs://bucket/plain/1.safetensors", {"w": np.ones(2)})
        checkpoint.write_average(
            "gs://bucket/plain/2.msgpack", checkpoint.steps("gs://bucket/plain")
        )
        assert checkpoint.load("gs://bucket/plain/2.msgpack")["w"][0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("part", ["training", "averaging"])
def test_a_bucket(tmp_path, part):
    run_beside_emulator(__name__, part, folder=tmp_path, timeout=400)


if __name__ == "__main__":
    with Emulator() as emulator:
        if sys.argv[1] == "training":
            averages()
            snapshots()
            callback()
        else:
            few_requests(emulator)
            replaced_inputs()
            errors(emulator)
            other_kinds_of_bucket()
            without_epaths_files()
            every_format(emulator)
            stored_commit(emulator)
            commands(emulator)
