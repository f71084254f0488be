"""Whether the inputs are of one model, and what the recipe does on a guess or leaves out."""

import itertools
import operator
from collections.abc import Iterator

import numpy as np

from ema_jax._chains import check_places
from ema_jax._files.checkpoints import Model, unreadable_parts
from ema_jax._files.layout.branches import Branch
from ema_jax._files.layout.files import label_files
from ema_jax._files.metrics import history_doubt
from ema_jax._files.mix.leaves import Leaf, Missing, are_equal
from ema_jax._files.recipe import Recipe
from ema_jax._files.runs import steps_in_names
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.locations import is_remote
from ema_jax._files.stored_averages import doubts_of, raw_weights_apart
from ema_jax._paths import Path, name_of, some_names
from ema_jax._text import some_of

_MOST_LISTED = 12


class Incomplete(ValueError):
    """The last input lacks leaves that an earlier one has, as while it is written or deleted."""


def check_alike(recipe: Recipe) -> None:
    """Refuses models whose leaves differ in name, shape or dtype, unless they are only copied."""
    for model in recipe.models:
        for leaf in model.leaves.values():
            if isinstance(leaf, Missing):
                raise leaf.error
    first, *others = recipe.models
    may_cast = recipe.request.dtype is not None or recipe.request.may_cast
    for other in others:
        for path in sorted(_unlike_paths(first, other) - set(recipe.mix.copied)):
            one, two = first.leaves.get(path), other.leaves.get(path)
            is_real = one and two and one.dtype.kind == two.dtype.kind == "f"
            if one and two and is_real and one.shape == two.shape:
                if may_cast:
                    continue
                fix = "Choose the result's type with --dtype or `dtype=`."
            else:
                fix = _fix_for_unlike(
                    path, other if one is None else first, one is None or two is None
                )
            raise (ValueError if two else Incomplete)(
                f"{name_of(path)!r} is {_described(one)} in {first.path} but {_described(two)} in "
                f"{other.path}. {fix}"
            )
        for path, leaf in other.leaves.items():
            if (
                leaf.dtype.kind == "V"
                and path not in recipe.excluded
                and not are_equal(first.leaves.get(path), leaf)
            ):
                raise ValueError(
                    f"{name_of(path)!r} is {leaf.dtype}, which can only be copied, and differs "
                    f"between {first.path} and {other.path}. Dequantise the models first."
                )


def _unlike_paths(first: Model, other: Model) -> set[Path]:
    unlike = set(first.leaves.keys() ^ other.leaves.keys())
    for path, leaf in other.leaves.items():
        twin = first.leaves.get(path, leaf)
        if (twin.shape, twin.dtype) != (leaf.shape, leaf.dtype):
            unlike.add(path)
    return unlike


def _fix_for_unlike(path: Path, holder: Model, is_missing: bool) -> str:
    layout = holder.checkpoint.layout
    if is_missing and layout.group_of[holder.origin(path)].role == "average":
        weights = next((x.branch.name for x in layout.groups if x.role == "weights"), "")
        return (
            "The run's average was added or removed between them. Average the weights alone with "
            f"--item {weights}, or choose steps on one side with --from or --until."
        )
    return (
        "Average checkpoints of one model, and give a sharded one by its index. To take this leaf "
        "from the last input, use --exclude or `mask=`."
    )


def _described(leaf: Leaf | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"


def doubts_about(recipe: Recipe) -> Iterator[str]:
    last = recipe.models[-1]
    if not recipe.request.ema:
        yield from (f"{last.path} {doubt}" for doubt in last.checkpoint.layout.doubts)
    else:
        if recipe.averages[-1].states:
            check_places(list(recipe.averages[-1].states))
        yield from doubts_of(recipe.averages[-1], last.checkpoint)
    yield from _guesses(recipe)
    if recipe.request.item is None:
        yield from _left_out(recipe)
    yield from _order(recipe)
    yield from _averages_among_steps(recipe)

    narrowed = recipe.wider_than_their_model - set(recipe.excluded)
    dtype = recipe.request.dtype
    if dtype and (paths := [x for x in narrowed if last.leaves[x].dtype.itemsize > dtype.itemsize]):
        spare = "" if recipe.request.replaced else ", or keep it as it is with --exclude"
        yield (
            f"{some_names(paths)} is kept wider than the rest of its model, but is cast to {dtype} "
            f"too. Drop --dtype{spare}."
        )
    if (
        (np.asarray(recipe.mix.rows) < 0).any()
        and last.home
        and not last.home.stored.format.has_names
    ):
        yield (
            f"{last.path} does not name its arrays, so all of them are averaged. If it holds "
            "Adam's moments or variances, the negative weights may push those below zero."
        )


def _guesses(recipe: Recipe) -> Iterator[str]:
    """The doubts of the groups that the recipe acts on, unless a flag has settled them."""
    last = recipe.models[-1]
    if len(recipe.models) == 1 and recipe.output is None:
        return  # It is only read.
    settled = {last.origin(path) for path in (*recipe.included, *recipe.excluded)}
    taken = set(last.paths if recipe.places is None else recipe.places) - settled
    groups = last.checkpoint.layout.groups
    item = last.checkpoint.model(recipe.request.item).branches[0] if recipe.request.item else None

    for group in groups:
        floats = {array.stored_path for array in group.floats}
        if item is not None and (item.lies_in(group.branch) or not group.branch.lies_in(item)):
            continue
        if recipe.places is None:
            if (
                group.treatment == "none"
                and floats & taken
                and len(recipe.models) > 1
                and group.branch.children
            ):
                yield (
                    f"{group.branch.name!r} in {last.path} is training state, but is averaged as "
                    "part of one model. Name the weights with --item, or use --format same."
                )
            elif group.doubt and floats & taken:
                yield group.doubt
        elif group.doubt and recipe.request.replaced is None:
            arrays = {x.stored_path for x in group.averaged} or floats
            if not arrays <= settled:
                yield group.doubt


def _left_out(recipe: Recipe) -> Iterator[str]:
    """The models and files of the last input that the result lacks, or that stay as they were."""
    last = recipe.models[-1]
    stored = last.checkpoint.stored
    if recipe.places is not None:
        duplicates = [file.name for file in label_files(stored) if file.role == "duplicate"]
        if duplicates:
            yield (
                f"The output leaves out {', '.join(duplicates)}: in {last.path} these hold the "
                "weights a second time, and a copy would be the last model, not the average."
            )
        if recipe.request.replaced is None:
            return
    elif recipe.output is not None:
        for name, error in unreadable_parts(stored).items():
            yield f"The output leaves out {name}. {error}"

    used = {*(recipe.places or last.paths), *last.stand_ins.values()}
    used.update(path for each in recipe.averages for path in each.stand_ins.values())
    raw_weights = raw_weights_apart(last)
    others = [
        group
        for group in last.checkpoint.layout.groups
        if group.averaged
        and (group.role == "weights" or any(x.leaf.size > 1 for x in group.averaged))
        and not (group.role == "weights" and group.of)  # A master copy is the same model.
        and group.branch not in raw_weights
        and used.isdisjoint(array.stored_path for array in group.arrays)
    ]
    if recipe.output is None:  # The caller sees what it got, so only the nearest are named.
        parent = last.branches[0].path[:-1]
        others = [
            group
            for group in others
            if group.role not in ("average", "statistics")  # `like` may have asked for less.
            and group.branch.children
            and group.branch.path[:-1] == parent
            and group.branch not in last.branches
        ]
    # An ordinary run with a stored average raises no doubt.
    if any(group.role != "average" for group in others):
        listed = some_of((describe(group.branch) for group in others), _MOST_LISTED)
        yield (
            f"Only {describe(last.branches[0])} is taken, and not {listed}, in {last.path}. Say "
            "which part you mean with --item or `item=`, or average them all with --format same."
        )


def describe(branch: Branch) -> str:
    return repr(branch.name) if branch.path else "the main model"


def _averages_among_steps(recipe: Recipe) -> Iterator[str]:
    """An output of ours that is named as one of the trainer's steps is chosen as one."""
    if not recipe.known_steps:
        return
    inputs = recipe.inputs
    records = each_of(lambda x: x.stored.record(), inputs, overlap=is_remote(inputs[-1].path))
    ours = [str(each.path) for each, record in zip(inputs, records, strict=True) if record]
    if 0 < len(ours) < len(inputs):
        yield (
            f"{some_of(ours)} is taken as a step of the run, but ema-jax made it from others. "
            "Move it out of the run, or choose steps with --until, --from or --match."
        )


def _order(recipe: Recipe) -> Iterator[str]:
    """Steps of one run that are out of order, or that contradict their names."""
    paths = [model.path for model in recipe.models]
    known = [step for step in recipe.known_steps or () if step is not None]
    steps = known if len(known) == len(paths) else steps_in_names(paths)
    if steps is None or len(paths) == 1:
        return
    newest = paths[steps.index(max(steps))]
    last = recipe.models[-1]
    copies = (
        recipe.places is not None
        or recipe.writes_a_folder
        or not all(map(recipe.mix.is_summed, last.leaves))
    )
    is_a_sum = np.count_nonzero(recipe.shares) > 1
    if newest != paths[-1] and is_a_sum and (copies or len(set(recipe.shares)) > 1):
        yield (
            f"The inputs are taken in the order given, in which {paths[-1]} is last, although "
            f"{newest} is later. What is not averaged, such as the optimizer's state, comes from "
            "the last. A shell sorts 100 before 80: name the run's folder with --all or --last."
        )
    in_order = [
        x for _, x in sorted(zip(steps, recipe.inputs, strict=True), key=operator.itemgetter(0))
    ]
    if doubt := history_doubt([each.path for each in in_order]):
        yield doubt
    recorded = [(each, step) for each in in_order if (step := each.step()) is not None]
    for (earlier, early), (later, late) in itertools.pairwise(recorded):
        if early > late:
            yield (
                f"{earlier.path} records step {early} and {later.path} step {late}, which "
                "contradicts their names. The names are followed. If they are of different runs, "
                "keep to one with --until, --from or --match."
            )
            return
