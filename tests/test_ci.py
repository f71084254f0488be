"""`.ci/run`'s list of stages, which the workflow repeats."""

import pathlib
import re
import subprocess

ROOT = pathlib.Path(__file__).parent.parent


def test_an_unknown_stage_lists_those_that_the_workflow_runs():
    script = ROOT / ".ci" / "run"
    process = subprocess.run(["bash", script, "lint", "lnit"], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "")  # Nothing has started.

    workflow = (ROOT / ".github" / "workflows" / "ci.yml").read_text()
    stages = re.findall(r"stage: \[(.*)\]", workflow)[0].split(", ")
    assert process.stderr == f"There is no stage 'lnit'. The stages are: {' '.join(stages)}.\n"
    assert re.findall(r"^stage_(\w+)\(\)", script.read_text(), re.MULTILINE) == stages
