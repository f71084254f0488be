"""`ema-jax rebuild`, and `ema-jax inspect` for a Tracker's folder."""

import argparse
import dataclasses
import json
import re
import textwrap
from typing import Any

import jax

from ema_jax._files.checks import check
from ema_jax._files.dtypes import dtype_of
from ema_jax._files.mix.leaves import ArrayType
from ema_jax._files.mix.mix import Mix
from ema_jax._files.outputs import output_for, template_for
from ema_jax._files.plan import Plan, Row
from ema_jax._files.storage.locations import Location
from ema_jax._paths import some_names
from ema_jax._text import printable
from ema_jax.cli.arguments import carry_out, request_from
from ema_jax.cli.horizon import chosen_schedule
from ema_jax.cli.report import Report, decision_lines, plan_report, snapshot_fields
from ema_jax.posthoc._folder import VERSION, read_manifest, saved_steps
from ema_jax.posthoc._rebuild import mix_of, plan_within
from ema_jax.posthoc._runs import open_run
from ema_jax.schedules import from_config, to_config

_NAME_AND_DECAY = re.compile(r"([^{].*)=([-+.\deE]+)")


def run(arguments: argparse.Namespace) -> Report | None:
    jax.config.update("jax_platforms", "cpu")  # The accelerator may be a training job's.
    request = request_from(arguments)
    tracked = _all_tracked(arguments.tracked or [])

    def prepare() -> Plan:
        run = open_run(arguments.directory, arguments.step, None, tracked, request, arguments.match)
        target = chosen_schedule(arguments, run.step)
        planned = plan_within(run, target, arguments.max_error)
        mix = mix_of(run, [planned])
        facts = {"step": run.step, "schedule": to_config(target), "error": planned.error}
        summary: dict[str, Any] = {"rebuild": facts | {"tracked": arguments.tracked}}
        plan = run.file_plan
        if plan is None:
            output = output_for(request.output or "", request.format, None, None)
            table = {
                path: Row(path, leaf, request.dtype if leaf.dtype.kind == "f" else None)
                for path, leaf in mix.last.leaves.items()
            }
            plan = Plan(request, table, mix, output=output, template=template_for(output, mix.last))
            summary["inputs"] = _snapshots_in(mix)
        metadata = {
            "step": str(run.step),
            "schedule": json.dumps(facts["schedule"]),
            "error": str(planned.error),
        }
        return check(
            dataclasses.replace(
                plan, terms=mix, metadata={**plan.metadata, **metadata}, summary=summary
            )
        )

    plan = carry_out(prepare, arguments)
    if plan is None:
        return None
    facts = plan.summary["rebuild"]
    error = float(plan.metadata["error"])
    target = from_config(facts["schedule"])
    what = f": {target} at step {facts['step']:,}, with an error of {error:.2g}"
    fields, lines = plan_report(plan, arguments, what)
    if masked := plan.terms.last.masked:
        lines.append(f"The run's mask left out {len(masked)} leaves or subtrees.")
    return Report(fields | facts, lines)


def _snapshots_in(mix: Mix) -> list[dict[str, Any]]:
    """Each step of a Tracker's that the mix reads, with the sum of its averages' weights."""
    weights: dict[str, float] = {}
    for source, weight in zip(mix.sources, mix.rows[0], strict=True):
        weights[source.path.name] = weights.get(source.path.name, 0) + float(weight)
    return [
        {"name": name, "step": int(name.removeprefix("step_")), "weight": weight}
        for name, weight in weights.items()
    ]


def _all_tracked(texts: list[str]) -> Any:
    values = [_tracked(text) for text in texts]
    if all(isinstance(value, dict) for value in values):
        return {name: each for value in values for name, each in value.items()} or None
    if len(values) > 1:
        raise ValueError(
            "--tracked is repeated, so each must name its average, as in --tracked NAME=DECAY."
        )
    return values[0]


def _tracked(text: str) -> Any:
    def parsed(value: Any) -> Any:
        if isinstance(value, dict) and "name" not in value:
            return {name: parsed(each) for name, each in value.items()}
        return value if type(value) in (int, float) else from_config(value)

    if match := _NAME_AND_DECAY.fullmatch(text):
        return {match[1]: _tracked(match[2])}
    try:
        return parsed(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"--tracked is neither a number, NAME=DECAY nor JSON ({error}).") from None


def snapshots_report(path: Location, with_leaves: bool) -> Report:
    manifest = read_manifest(path)
    steps = saved_steps(path)
    types = {x: ArrayType(shape, dtype_of(dtype)) for x, (shape, dtype) in manifest.leaves.items()}
    fields = snapshot_fields(types, with_leaves)
    fields["steps"] = [{"name": f"step_{step}", "step": step, "finished": True} for step in steps]
    fields["schedules"] = list(map(to_config, manifest.schedules))
    lines = [
        printable(f"{path}: post-hoc snapshots, format version {VERSION}"),
        f"schedules: {', '.join(map(str, manifest.schedules))}",
        textwrap.fill(f"{len(steps)} steps: {', '.join(map(str, steps))}", 100),
        *decision_lines(fields),
    ]
    if manifest.left_out:
        lines.append(printable(f"The run's mask left out {some_names(manifest.left_out)}."))
    return Report(fields, lines)
