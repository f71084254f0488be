"""Prints a causal language model's loss, in nats per token. `benchmarks.finetune` runs this."""

import argparse
import pathlib

import numpy as np
import torch
from transformers import AutoModelForCausalLM

BATCH = 4


def mean_loss(model_path: str, windows: torch.Tensor, bfloat16: bool) -> float:
    model = AutoModelForCausalLM.from_pretrained(model_path).eval()
    total = 0.0
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        for batch in windows.split(BATCH):
            total += len(batch) * model(batch, labels=batch, use_cache=False).loss.item()
    return total / len(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder that transformers loads, or a model's name")
    parser.add_argument("windows", type=pathlib.Path, help="a .npy file with rows of tokens")
    parser.add_argument("--bfloat16", action="store_true", help="faster, and less exact")
    arguments = parser.parse_args()
    windows = torch.from_numpy(np.load(arguments.windows))
    print(mean_loss(arguments.model, windows, arguments.bfloat16))


if __name__ == "__main__":
    main()
