"""A trainer that keeps its last two checkpoints, for `follow` to run beside. It starts quickly."""

import json
import pathlib
import shutil
import time

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

STEPS = 200


def weights(step):
    noise = np.random.default_rng(step).normal(size=300)
    return (1 + step / 1000 + noise / 100).astype(ml_dtypes.bfloat16)


def save(step, w=None):
    """In the order of the transformers Trainer."""
    folder = pathlib.Path(f"run/checkpoint-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    save_file({"w": weights(step) if w is None else np.float32([w])}, folder / "model.safetensors")
    (folder / "optimizer.pt").write_text("state")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def steps_taken():
    file = pathlib.Path("kept/.ema-jax-follow.json")
    state = json.loads(file.read_text())["state"] if file.exists() else None
    return state["step"] if state else 0


def train():
    """Resumes after the last step that was taken, and never runs so far ahead that one is lost."""
    whole = [
        int(x.parent.name[11:])
        for x in pathlib.Path().glob("run/*/trainer_state.json")
        if x.stat().st_size
    ]
    for step in range(max(whole, default=0) + 1, STEPS + 1):
        while steps_taken() < step - 2:
            time.sleep(0.002)
        save(step)
        for old in pathlib.Path("run").iterdir():
            if int(old.name[11:]) <= step - 2:
                shutil.rmtree(old)


if __name__ == "__main__":
    train()
