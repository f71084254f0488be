"""`ema-jax search`."""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import math
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from ema_jax._files.checkpoints import open_checkpoints
from ema_jax._files.checks import check
from ema_jax._files.checks.output import check_spares_inputs
from ema_jax._files.metrics import recorded_best
from ema_jax._files.mix.mix import Diverged, NotFinite
from ema_jax._files.plan import Plan
from ema_jax._files.planning import plan_average
from ema_jax._files.scoring import Failure, ScoreLog, Scorer
from ema_jax._files.search import BASELINE, STORED_AVERAGE, Candidate, explore, explore_models
from ema_jax._files.storage.commits import remove, scratch_beside
from ema_jax._files.storage.files import Changed
from ema_jax._files.storage.listing import is_folder
from ema_jax._files.storage.locations import Location, PathLike, absolute, location, names_a_folder
from ema_jax._files.write import write
from ema_jax._text import printable, warn
from ema_jax.cli.arguments import request_from
from ema_jax.cli.average import chosen_steps
from ema_jax.cli.plots import Plot
from ema_jax.cli.report import Report, Row, input_rows, plan_report, rows_table
from ema_jax.cli.search_plot import draw_search

_BUDGET = 12


def run(arguments: argparse.Namespace) -> Report:
    if arguments.budget is not None and arguments.budget < 1:
        raise ValueError(f"--budget must be at least 1, but is {arguments.budget}.")
    search = _Search(arguments)
    if arguments.dry_run:
        what = f", the best of up to {search.budget} averages of these"
        return plan_report(search.everything, arguments, what)
    with _stopping_on_signals(), _keeping_scores(search):
        with scratch_beside(search.output) as folder:
            search.explore(folder / search.output.name)
        best = search.best()
        write(lambda: check(search.plan(best, search.request.output)))
    if search.plot:
        steps = search.steps if search.everything.is_one_run else None
        draw_search(search.plot, search.scores, best, steps, search.sign)

    rows = search.rows()
    fields = {"candidates": list(rows.values()), "best": rows[best], "output": arguments.output}
    fields["command"] = _average_command(arguments, search, best)
    lines = [
        search.table(),
        "",
        printable(f"Wrote {arguments.output}, the best of them: {best.name}. To make it again:"),
        printable(fields["command"]),
    ]
    if len(rows) > 1 and all(row["gain"] == 0 for row in rows.values()):
        lines.insert(1, "All scores are equal. Check that --eval reads the path that it is given.")
    return Report(fields, lines)


@contextlib.contextmanager
def _keeping_scores(search: "_Search") -> Iterator[None]:
    """They took the longest, so an error prints them, as when an input is rotated away."""
    try:
        yield
    except (OSError, ValueError) as error:
        if all(map(math.isnan, search.scores.values())):
            raise
        raise Failure(f"{printable(error)}\nThe scores until then:\n{search.table()}") from None


class _Search:
    """Everything is checked as this is made, before the first evaluation."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self.sign = 1 if arguments.mode == "min" else -1
        self.request = request_from(arguments)
        self.output = location(self.request.output or "")
        self._scorer = Scorer(arguments.eval, arguments.metric)

        arguments.all = arguments.all or (
            len(arguments.files) == 1
            and arguments.last is None
            and is_folder(location(arguments.files[0]))
        )
        chosen = chosen_steps(arguments)
        self.is_from_a_run = chosen is not None
        self.inputs = open_checkpoints(arguments.files if chosen is None else chosen.values())
        if len(self.inputs) < 2:
            raise ValueError(
                f"There is only one checkpoint, {self.inputs[0].path}, and so nothing to search. "
                "Save more of them, or keep an average beside the run with `ema-jax follow`."
            )
        if chosen is None:  # So that the order in which they were given cannot matter.
            self.inputs.sort(key=lambda each: str(absolute(each.path)))
        steps = list(chosen or ()) or None
        self.everything = check(plan_average(self.inputs, None, self.request, steps))
        self.inputs = self.everything.inputs
        self.steps = [step for step in self.everything.steps if step is not None]
        is_a_soup = not self.everything.is_one_run and len(self.inputs) > 2
        self.budget = arguments.budget or (2 * len(self.inputs) - 1 if is_a_soup else _BUDGET)

        self._check_side_outputs()
        self.plot = Plot(arguments.plot) if arguments.plot else None
        self._log = ScoreLog(arguments.log and location(arguments.log))
        self.scores: dict[Candidate, float] = {}
        self._input_rows: dict[Candidate, list[Row]] = {}

    def _check_side_outputs(self) -> None:
        paths = [location(x) for x in (self._arguments.log, self._arguments.plot) if x]
        for path in paths:
            check_spares_inputs(path, [checkpoint.stored for checkpoint in self.inputs])
            others = [absolute(x) for x in (self.output, *paths) if x is not path]
            around = absolute(path), *absolute(path).parents
            if is_folder(path) or any(other in around for other in others):
                raise ValueError(
                    f"{path} is a folder, or is or lies in another output of this command. Give "
                    "--log and --plot files of their own, beside the output."
                )

    def plan(self, candidate: Candidate, output: PathLike | None) -> Plan:
        """Not checked, since all the inputs were checked together."""
        ema = self.request.ema or candidate is STORED_AVERAGE
        request = dataclasses.replace(self.request, ema=ema, output=output)
        inputs = [self.inputs[index] for index in candidate.indexes]
        steps = [self.steps[x] for x in candidate.indexes] if self.everything.is_one_run else None
        return plan_average(inputs, candidate.weights, request, steps)

    def explore(self, path: Location) -> None:
        def loss_of(candidate: Candidate) -> float:
            self.scores[candidate] = self._score(candidate, path)
            return self.sign * self.scores[candidate]

        paths = [each.path for each in self.inputs]
        if self.everything.is_one_run:
            explore(self.steps, loss_of, self.budget, self._has_average(), recorded_best(paths))
        else:
            explore_models(list(map(str, paths)), loss_of, self.budget)

    def _has_average(self) -> bool:
        if self.request.ema or not self.inputs[-1].layout.averages:
            return False
        try:
            check(self.plan(STORED_AVERAGE, self.request.output))
        except ValueError as error:
            if not all(average.is_snapshot for average in self.inputs[-1].layout.averages):
                warn(f"The stored average is not tried. {error}")
            return False
        return True

    def _score(self, candidate: Candidate, path: Location) -> float:
        """NaN for a candidate that failed."""
        named = f"{path}/" if names_a_folder(self._arguments.output) else path
        plan = self.plan(candidate, named)
        self._input_rows[candidate] = input_rows(plan)
        facts = [self._arguments.eval, self._arguments.metric, plan.identity()]
        key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        is_first = all(map(math.isnan, self.scores.values()))
        score = None if is_first else self._log.scores.get(key)
        if score is None:
            try:
                score = self._evaluate(plan, path)
            except (Failure, NotFinite, Diverged, Changed, FileNotFoundError) as error:
                self._fail(
                    candidate, error, is_fatal=isinstance(error, Failure) and not self.scores
                )
                return math.nan
            if is_first and math.isfinite(score) and not self._log.trust_only_with(key, score):
                warn(f"{candidate.name!r} now scores otherwise, so the log's scores are not used.")
            self._log.add(key, candidate.name, score)
        if not math.isfinite(score):
            self._fail(candidate, Failure("its score is not finite."))
            return math.nan
        if sys.stderr.isatty():
            line = f"{len(self.scores) + 1}. {candidate.name}: {score:.6g}"
            print(printable(line), file=sys.stderr)
        return score

    def _fail(self, candidate: Candidate, error: Exception, *, is_fatal: bool = False) -> None:
        text = str(error) if isinstance(error, Failure) else printable(error)
        if is_fatal or candidate is BASELINE:
            path = printable(self.inputs[candidate.indexes[-1]].path)
            raise Failure(f"--eval failed on the baseline, made from {path}: {text}")
        cause, *stderr = text.splitlines()
        warn(" ".join([f"The candidate {candidate.name!r} failed: {cause}", *stderr[-1:]]))

    def _evaluate(self, plan: Plan, path: Location) -> float:
        try:
            # Its doubts were raised for all the inputs together.
            with warnings.catch_warnings(action="ignore"):
                write(lambda: plan)
            return self._scorer.score(path)
        finally:
            remove(path)

    def best(self, family: str | None = None) -> Candidate:
        """Among equals, the one that was tried first, or else the larger soup."""
        scored = [each for each, score in self.scores.items() if not math.isnan(score)]
        if not scored:
            raise ValueError("No input got a finite score. Check --eval, and the models.")
        return min(
            (each for each in scored if family in (None, each.family)),
            key=lambda x: (self.sign * self.scores[x], -len(x.indexes) * (x.family == "soup")),
        )

    def rows(self) -> dict[Candidate, Row]:
        """A gain is over a run's last checkpoint, or else over the best input."""
        baseline = self.scores[BASELINE if BASELINE in self.scores else self.best("single")]
        return {
            candidate: {
                "name": candidate.name,
                "inputs": self._input_rows[candidate],
                "score": None if math.isnan(score) else score,
                "gain": None if math.isnan(score) else self.sign * (baseline - score) + 0.0,
            }
            for candidate, score in self.scores.items()
        }

    def table(self) -> str:
        rows = [x | {"score": "failed"} if x["score"] is None else x for x in self.rows().values()]
        return rows_table(rows, "name", "score", "gain")


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Makes SIGTERM and a closed terminal unwind as Ctrl-C does."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restoring:
        for name in ("SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            # One that is ignored, as under nohup, stays so.
            if number and is_main and signal.getsignal(number) is not signal.SIG_IGN:
                restoring.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _average_command(arguments: argparse.Namespace, search: _Search, best: Candidate) -> str:
    words = ["ema-jax", "average"]
    if search.is_from_a_run:
        # With --until, it gives the same once the run has gone on.
        words += [arguments.files[0], "--until", str(search.steps[best.indexes[-1]])]
        for name in ("match", "every"):
            if getattr(arguments, name) is not None:
                words += [f"--{name}", str(getattr(arguments, name))]
        words += ["--last", str(len(best.indexes))]
    else:
        words += [str(search.inputs[index].path) for index in best.indexes]
    if best.weights:
        words += ["--weights", *(f"{weight:g}" for weight in best.weights)]
    if arguments.ema or best is STORED_AVERAGE:
        words.append("--ema")
    for name in ("item", "format", "dtype"):
        if getattr(arguments, name) is not None:
            words += [f"--{name}", getattr(arguments, name)]
    for name in ("include", "exclude"):
        words += [f"--{name}={glob}" for glob in getattr(arguments, name)]
    return shlex.join([*words, "-o", arguments.output])
