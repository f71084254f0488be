"""Everything that takes a path, against an emulator of a bucket on loopback.

Run as a module, this file starts the emulator. The clients read their addresses when imported.
"""

import os
import pathlib
import socket
import socketserver
import subprocess
import sys
import time

import pytest

# A network of its own, with loopback alone, makes sure that no client goes elsewhere.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def use_the_bucket(port):
    from gcp_storage_emulator.server import Response, create_server

    socketserver.TCPServer.request_queue_size = 1024  # Clients stall on the default of 5.

    # A real download names its generation. Orbax needs that whenever it rewrites a manifest.
    write_file = Response.write_file

    def with_generation(response, *args, **kwargs):
        response["x-goog-generation"] = str(time.time_ns())
        write_file(response, *args, **kwargs)

    Response.write_file = with_generation
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    try:
        averages()
        snapshots()
        callback()
    finally:
        server.stop()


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
    from ema_jax.cli import main

    folder, w = "gs://bucket/snapshots", jnp.zeros(2)
    with posthoc.Tracker(folder, [schedules.constant(0)]) as tracker:
        history = [tracker.transform.init(w)]
        for value in (1, 2, 3):
            history.append(tracker.transform.update(w + value, history[-1], w)[1])
            tracker.save(history[-1])
        assert posthoc.rebuild(folder, schedules.uniform()).params[0] == 2
        tracker.save(tracker.transform.update(w + 7, history[1], w)[1])  # A rollback.
    assert main(["rebuild", folder, "--swa", "1", "-o", "gs://bucket/swa.safetensors"]) == 0
    assert checkpoint.load("gs://bucket/swa.safetensors")[0] == 4
    (aside,) = (checkpoint.steps(folder)[1].parent / "abandoned").iterdir()
    assert posthoc.rebuild(aside, schedules.constant(0)).params[0] == 3


def callback():
    import chex

    from ema_jax.keras import Ema
    from tests.test_keras import FIT, new_model

    first, second = (Ema(prefix="gs://bucket/keras/run") for _ in range(2))
    new_model().fit(**FIT, callbacks=[first])
    second.set_model(new_model())
    chex.assert_trees_all_equal(second.ema_weights, first.ema_weights)


@pytest.mark.slow
def test_a_bucket(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(pathlib.Path(__file__).parents[1]),
        "HOME": str(tmp_path),  # So that no credentials are found.
        **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{address}"),
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        "NO_GCE_CHECK": "true",
        "GOOGLE_CLOUD_PROJECT": "test",
        "GCSFS_DEFAULT_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "KERAS_BACKEND": "jax",
        "JAX_PLATFORMS": "cpu",
    }
    can_isolate = subprocess.run(["env", *ISOLATED, "true"]).returncode == 0
    command = [*(ISOLATED if can_isolate else []), sys.executable, "-m", __name__, str(port)]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True, timeout=300)


if __name__ == "__main__":
    use_the_bucket(int(sys.argv[1]))
