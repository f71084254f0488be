"""The one pass that labels a checkpoint's leaves.

It finds the optimizers, cuts the rest into candidates for models, pairs stored averages with those,
and judges what is left over. The rules are in docs/rules.md.
"""

from collections.abc import Iterator

from ema_jax._files import conventions
from ema_jax._files.formats.base import Stored
from ema_jax._files.layout.choosing import ModelChooser
from ema_jax._files.layout.copies import Copies
from ema_jax._files.layout.judging import label_the_rest
from ema_jax._files.layout.labels import Layout
from ema_jax._files.layout.survey import Survey


def label(stored: Stored) -> Layout:
    """Reads no values, but for samples of what may be a copy of the weights."""
    survey = Survey(stored)
    copies = Copies(survey)
    copies.label()
    label_the_rest(survey)
    order = {node: index for index, node in enumerate(survey.root.descendants())}
    chooser = ModelChooser(survey.optimizers, survey.holding_optimizers)
    return Layout(
        root=survey.root,
        groups=sorted(survey.groups, key=lambda group: order[group.branch]),
        averages=copies.averages,
        masters=copies.masters,
        residuals=copies.residuals,
        model=chooser.weights_in(survey.root),
        raw_model=chooser.weights_in(survey.root, raw=True),
        hidden=copies.hidden,
        mirrors=survey.mirrors,
        doubts=list(_doubts(survey)),
    )


def _doubts(survey: Survey) -> Iterator[str]:
    states = (node for optimizer in survey.optimizers for node in optimizer.descendants())
    if any(conventions.SCHEDULE_FREE.library(node.children) for node in states):
        yield (
            "was trained with optax's schedule_free, so its weights are the point where "
            "gradients are taken, not the one to evaluate. That one is an average already: "
            "restore the last state, and call optax.contrib.schedule_free_eval_params."
        )
