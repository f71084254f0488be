"""Fine-tunes distilgpt2 at a constant rate and averages the run, against a tuned linear decay.

The transformers Trainer teaches the model the docstrings of Python's standard library. Every choice
is made on the validation files, and every reported loss is from the test files. It needs torch,
transformers and accelerate, and downloads the model. See docs/evidence.md.
"""

import argparse
import ast
import contextlib
import dataclasses
import json
import math
import os
import pathlib
import shlex
import shutil
import statistics
import subprocess
import sys
import sysconfig
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"
SEEDS = 0, 1, 2  # The first one tunes the learning rates.
STEPS = 96
WARMUP_STEPS = 6
CHECKPOINT_EVERY = 6
BATCH = 8
CONTEXT = 64
FIRST_RATE = 2e-4
HELD_OUT_WINDOWS = {"validation": 64, "test": 256}  # A search scores the validation set 12 times.
# Where the CPU has no instructions for bfloat16, that is many times slower than float32.
CPU_INFO = pathlib.Path("/proc/cpuinfo")
HAS_BFLOAT16 = CPU_INFO.exists() and "bf16" in CPU_INFO.read_text()
SCORER = pathlib.Path(__file__).with_name("finetune_score.py")

# The files and their splits are those of `byte_transformer`. Importing that module, or `timing`,
# would need JAX, which a PyTorch environment may not have.
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}

CONSTANT = "constant_with_warmup"  # The Trainer's names for the two schedules.
LINEAR = "linear"

LAST = "constant rate, last checkpoint"
SEARCH = "the same run, `search`"
FOLLOW = "the same run, `follow`"
DECAY = "linear decay"
SEED_COLUMNS = *(f"Seed {seed}" for seed in SEEDS), "Mean"

# `follow`'s flags, to compare with its default. A decay of 1 is the plain mean.
OTHER_WIDTHS = "--sigma-rel=0.05", "--sigma-rel=0.1", "--sigma-rel=0.2", "--decay=1"

Result = dict[str, Any]


def cpu_seconds() -> float:
    """The CPU time of this process and of the children that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def run_once(path: pathlib.Path, stage: Callable[[], Result]) -> Result:
    """Runs a stage and keeps its result and its CPU time in `path`, unless they are there."""
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        start = cpu_seconds()
        result = stage()
        result["cpu_seconds"] = cpu_seconds() - start
        draft = path.with_suffix(".draft")  # A kill must not leave half a result.
        draft.write_text(json.dumps(result, indent=1))
        draft.replace(path)
    return json.loads(path.read_text())


def stdout_of(command: Sequence[str | pathlib.Path]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def remove_folder(folder: pathlib.Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def read_docstrings() -> dict[str, list[str]]:
    """Each split's documents. A document is the docstrings of one file."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    documented = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    documents = {"train": [], "validation": [], "test": []}
    seen = set()
    for file in sorted(root.rglob("*.py")):
        name = file.relative_to(root)
        if not SKIPPED_FOLDERS.isdisjoint(name.parts):
            continue
        docstrings = []
        for node in ast.walk(ast.parse(file.read_bytes())):
            # Some files copy the docstrings of others, which would leak into the held-out splits.
            if isinstance(node, documented) and (text := ast.get_docstring(node)):
                if text not in seen:
                    docstrings.append(text)
                seen.add(text)
        if docstrings:
            tenth = zlib.crc32(name.as_posix().encode()) % 10
            split = {0: "validation", 1: "test"}.get(tenth, "train")
            documents[split].append("\n\n".join(docstrings))
    return documents


def write_windows(work: pathlib.Path) -> Result:
    """Writes each split as rows of `CONTEXT` tokens, so that scoring needs no tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {}
    for split, documents in read_docstrings().items():
        tokens = []
        for document in documents:
            tokens += tokenizer.encode(document + tokenizer.eos_token, verbose=False)
        count = len(tokens) // CONTEXT
        windows = np.array(tokens[: count * CONTEXT], np.int64).reshape(count, CONTEXT)
        if split in HELD_OUT_WINDOWS:
            windows = windows[np.linspace(0, count - 1, HELD_OUT_WINDOWS[split], dtype=int)]
        np.save(work / f"{split}.npy", windows)
        sizes[split] = {"files": len(documents), "tokens": len(tokens), "windows": len(windows)}
    return sizes


def score_command(work: pathlib.Path, model: str | pathlib.Path, split: str) -> list[str]:
    command = [sys.executable, str(SCORER), str(model), str(work / f"{split}.npy")]
    # Choices can bear bfloat16's rounding. The reported gaps are small, so they get float32.
    if split == "validation" and HAS_BFLOAT16:
        command.append("--bfloat16")
    return command


def score(work: pathlib.Path, model: str | pathlib.Path, split: str) -> Result:
    return {"loss": float(stdout_of(score_command(work, model, split)).splitlines()[-1])}


def follow_name(flags: Sequence[str]) -> str:
    return "".join(("follow", *flags))


@dataclasses.dataclass(frozen=True)
class Run:
    """One fine-tune, and all that is made from it. Each method is a stage that runs only once."""

    work: pathlib.Path
    schedule: str
    rate: float
    seed: int

    @property
    def folder(self) -> pathlib.Path:
        return self.work / f"{self.schedule}-rate-{self.rate:g}-seed-{self.seed}"

    @property
    def checkpoints(self) -> pathlib.Path:
        return self.folder / "run"

    @property
    def last_checkpoint(self) -> pathlib.Path:
        return self.checkpoints / f"checkpoint-{STEPS}"

    def train(self) -> Result:
        def stage() -> Result:
            remove_folder(self.checkpoints)  # What a killed run left has no optimizer state.
            settings = TrainingArguments(
                output_dir=str(self.checkpoints),
                learning_rate=self.rate,
                lr_scheduler_type=self.schedule,
                warmup_steps=WARMUP_STEPS,
                max_steps=STEPS,
                per_device_train_batch_size=BATCH,
                seed=self.seed,  # Runs with the same seed share their batches and their dropout.
                save_steps=CHECKPOINT_EVERY if self.schedule == CONSTANT else STEPS,
                save_only_model=True,
                logging_steps=CHECKPOINT_EVERY,
                use_cpu=True,  # The costs are compared in CPU time.
                bf16=HAS_BFLOAT16,  # Only the arithmetic: the weights are float32.
                disable_tqdm=True,
                report_to="none",
            )
            windows = np.load(self.work / "train.npy").tolist()
            dataset = [{"input_ids": window, "labels": window} for window in windows]
            model = AutoModelForCausalLM.from_pretrained(MODEL)
            with contextlib.redirect_stdout(sys.stderr):  # Keep stdout for the tables.
                outcome = Trainer(model, settings, train_dataset=dataset).train()
            return {"steps": outcome.global_step}

        return run_once(self.folder / "train.json", stage)

    def shipped(self, ema_jax: Sequence[str]) -> pathlib.Path:
        """What this side gives with no more evaluations: `follow`'s average, or the decay's end."""
        return self.last_checkpoint if self.schedule == LINEAR else self.followed(ema_jax)

    def followed(self, ema_jax: Sequence[str], *flags: str) -> pathlib.Path:
        self.follow(ema_jax, *flags)
        return self.folder / follow_name(flags) / self.last_checkpoint.name

    def validate(self, ema_jax: Sequence[str] = ()) -> Result:
        model = self.shipped(ema_jax)
        path = self.folder / "validation.json"
        return run_once(path, lambda: score(self.work, model, "validation"))

    def test(self, model: pathlib.Path) -> float:
        name = model.relative_to(self.folder).parts[0]
        path = self.folder / f"test-{name}.json"
        return run_once(path, lambda: score(self.work, model, "test"))["loss"]

    def search(self, ema_jax: Sequence[str]) -> Result:
        def stage() -> Result:
            output = self.folder / "best"
            remove_folder(output)
            evaluate = shlex.join(score_command(self.work, "{}", "validation"))
            flags = "--eval", evaluate, "--mode", "min", "-o", f"{output}/", "--json"
            return json.loads(stdout_of([*ema_jax, "search", self.checkpoints, *flags]))

        return run_once(self.folder / "search.json", stage)

    def follow(self, ema_jax: Sequence[str], *flags: str) -> Result:
        name = follow_name(flags)

        def stage() -> Result:
            output = self.folder / name
            remove_folder(output)  # `follow` would resume, and its cost would come out too low.
            stdout_of([*ema_jax, "follow", self.checkpoints, "-o", f"{output}/", "--once", *flags])
            return {}

        return run_once(self.folder / f"{name}.json", stage)


def tune(work: pathlib.Path, schedule: str, ema_jax: Sequence[str]) -> list[Run]:
    """Doubles and halves the rate until the best has a worse one on each side. Best comes first.

    A run is judged by what it would ship. By its last checkpoint, a constant rate comes out so low
    that there is nothing to average.
    """

    def validation_loss(run: Run) -> float:
        loss = run.validate(ema_jax)["loss"]
        return math.inf if math.isnan(loss) else loss

    runs = []
    untried = [FIRST_RATE]
    while untried:
        run = Run(work, schedule, untried[0], SEEDS[0])
        run.train()
        runs = sorted([*runs, run], key=validation_loss)
        for loser in runs[1:]:
            remove_folder(loser.checkpoints)  # A constant run's checkpoints take 5 GB.
        tried = {run.rate for run in runs}
        untried = [rate for rate in (runs[0].rate * 2, runs[0].rate / 2) if rate not in tried]
    return runs


def train_every_seed(tuned: Run) -> list[Run]:
    runs = [dataclasses.replace(tuned, seed=seed) for seed in SEEDS]
    for run in runs:
        run.train()
    return runs


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def cells(values: Sequence[float], spec: str) -> list[str]:
    """One for each of `SEED_COLUMNS`."""
    return [f"{value:{spec}}" for value in (*values, statistics.mean(values))]


def print_losses(losses: dict[str, list[float]]) -> None:
    rows = [(method, *cells(values, ".3f")) for method, values in losses.items()]
    print_table(("Test loss", *SEED_COLUMNS), rows)

    rows = []
    for method, values in losses.items():
        if method != DECAY:
            rows.append((method, *cells(np.subtract(values, losses[DECAY]).tolist(), "+.3f")))
    print_table(("Minus linear decay", *SEED_COLUMNS), rows)


def print_gains(last: Sequence[float], losses: dict[str, list[float]]) -> None:
    """How far each average of the constant-rate runs gets below their last checkpoints."""
    gains = {method: np.subtract(last, values) for method, values in losses.items()}
    rows = []
    for method, by_seed in gains.items():
        share = by_seed.mean() / gains[SEARCH].mean()
        rows.append((method, *cells(by_seed.tolist(), ".3f"), f"{share:.0%}"))
    print_table(("Gain", *SEED_COLUMNS, "Of `search`'s"), rows)


def print_tuning(tuning: dict[str, list[Run]]) -> None:
    rows = []
    for schedule, runs in tuning.items():
        for run in sorted(runs, key=lambda run: run.rate):
            chosen = "chosen" if run == runs[0] else ""
            rows.append((schedule, f"{run.rate:g}", f"{run.validate()['loss']:.3f}", chosen))
    print_table(("Schedule", "Peak rate", f"Validation loss, seed {SEEDS[0]}", ""), rows)


def print_searches(searches: Sequence[Result]) -> None:
    rows = []
    for seed, search in zip(SEEDS, searches, strict=True):
        best = search["best"]
        baseline = search["candidates"][0]
        rows.append((seed, best["name"], f"{best['score']:.3f}", f"{baseline['score']:.3f}"))
    print_table(("Seed", "`search` chose", "Its validation loss", "The last checkpoint's"), rows)


def print_costs(
    tuning: dict[str, list[Run]],
    seeds: dict[str, list[Run]],
    searches: Sequence[Result],
    follows: Sequence[Result],
) -> None:
    """What one model costs, as a mean over the seeds. Scoring the test set is no method's cost."""

    def mean_seconds(results: Sequence[Result]) -> str:
        return f"{statistics.mean(result['cpu_seconds'] for result in results):.0f}"

    rows = []
    for schedule, runs in seeds.items():
        seconds = mean_seconds([run.train() for run in runs])
        rows.append((f"{schedule}, at a known rate", 1, STEPS, 0, seconds))
        tried = tuning[schedule]
        total = sum(run.train()["cpu_seconds"] + run.validate()["cpu_seconds"] for run in tried)
        count = len(tried)
        rows.append((f"{schedule}, tuning the rate", count, count * STEPS, count, f"{total:.0f}"))
    evaluations = statistics.mean(len(search["candidates"]) for search in searches)
    rows.append(("`search`, after the run", 0, 0, f"{evaluations:.3g}", mean_seconds(searches)))
    rows.append(("`follow`, after the run", 0, 0, 0, mean_seconds(follows)))
    print_table(("Cost", "Training runs", "Steps", "Evaluations", "CPU seconds"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work",
        type=pathlib.Path,
        help="a folder for about 30 GB of models; a rerun repeats no stage that finished there",
    )
    parser.add_argument(
        "--ema-jax",
        type=shlex.split,
        default="ema-jax",
        metavar="COMMAND",
        help="how to run ema-jax, which may be in another environment (default: from PATH)",
    )
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    ema_jax = arguments.ema_jax
    # Say so now, and not after the training.
    if not (ema_jax and shutil.which(ema_jax[0])):
        parser.error(f"Cannot run {shlex.join(ema_jax)}. Install ema-jax, or pass --ema-jax.")

    run_once(work / "data.json", lambda: write_windows(work))
    tuning = {schedule: tune(work, schedule, ema_jax) for schedule in (CONSTANT, LINEAR)}
    seeds = {schedule: train_every_seed(runs[0]) for schedule, runs in tuning.items()}

    losses = {LAST: [run.test(run.last_checkpoint) for run in seeds[CONSTANT]]}
    follows = [run.follow(ema_jax) for run in seeds[CONSTANT]]
    losses[FOLLOW] = [run.test(run.shipped(ema_jax)) for run in seeds[CONSTANT]]
    searches = [run.search(ema_jax) for run in seeds[CONSTANT]]
    losses[SEARCH] = [run.test(run.folder / "best") for run in seeds[CONSTANT]]
    losses[DECAY] = [run.test(run.last_checkpoint) for run in seeds[LINEAR]]
    averages = {SEARCH: losses[SEARCH], FOLLOW: losses[FOLLOW]}
    for flag in OTHER_WIDTHS:
        tested = [run.test(run.followed(ema_jax, flag)) for run in seeds[CONSTANT]]
        averages[f"the same run, `follow {flag}`"] = tested
    pretrained = run_once(work / "test-pretrained.json", lambda: score(work, MODEL, "test"))

    print(f"Before fine-tuning, the test loss is {pretrained['loss']:.3f} nats per token.\n")
    print_losses(losses)
    print_gains(losses[LAST], averages)
    print_tuning(tuning)
    print_searches(searches)
    print_costs(tuning, seeds, searches, follows)


if __name__ == "__main__":
    main()
