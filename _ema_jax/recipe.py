"""A recipe: all that one request will do. Planning reads the labels, and writes nothing.

`average`, `load`, `soup`, `rebuild`, `search` and `follow` differ only in the recipe they ask for.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from _ema_jax import __version__, conventions
from _ema_jax.checkpoints import Checkpoint, Model
from _ema_jax.dtypes import DType
from _ema_jax.formats.base import Result, Stored
from _ema_jax.io.locations import PathLike, absolute
from _ema_jax.layout.branches import Branch
from _ema_jax.layout.labels import Copy, Layout
from _ema_jax.mix.leaves import Leaf, Source, Zeros, are_equal
from _ema_jax.mix.mix import Mix
from _ema_jax.outputs import Output, output_for, template_for
from _ema_jax.paths import Path, matching, name_of, unwrapped_path
from _ema_jax.runs import steps_in_names
from _ema_jax.step_names import StepNumber
from _ema_jax.stored_averages import Averaged, the_average

Exclude: TypeAlias = Callable[[Mapping[Path, Leaf]], Collection[Path]]


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for, apart from the inputs and their weights.

    Attributes:
        item: The branch to take.
        ema: Whether each stored average stands for its raw weights.
        dtype: What to cast the models to.
        include: Globs for floating leaves to average, whatever their role.
        exclude: Globs for leaves to take from the last input.
        mask: Gives more of those, from the leaves of the models.
        output: Where to write. With None, the result is a tree in memory.
        format: How to write it.
        force: Whether an earlier output folder of ours may be replaced.
        model_of: Takes one model from a checkpoint, if not as `item` and `ema` say.
        replaced: For `rebuild`: the copies of that model that its result replaces too.
        may_cast: Whether the inputs' floating types may differ, although there is no `dtype`.
    """

    item: str | None = None
    ema: bool = False
    dtype: DType | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    mask: Exclude | None = None
    output: PathLike | None = None
    format: str | None = None
    force: bool = False
    model_of: Callable[[Checkpoint], Model] | None = None
    replaced: Callable[[Model], list[Copy]] | None = None
    may_cast: bool = False


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What will be summed, copied and written.

    Attributes:
        request: What was asked for.
        models: What is taken from each input. None, for a Tracker's snapshots.
        mix: The sum, in the paths of those models.
        output: Its form, unless it is a tree in memory.
        places: For an output of the whole checkpoint, the path in the mix of each stored leaf that
            is replaced. The rest are copied from the last input.
        averages: With `ema`, the average that is taken from each input. For `rebuild`, those of
            the last input that are replaced.
        excluded: The paths in the mix that a flag or a mask takes from the last input.
        included: The paths in the mix that a flag averages.
        known_steps: Each input's step, if they were chosen from a run.
        metadata: Text for safetensors to keep.
        summary: What its record says in addition, or in place of the usual.
    """

    request: Request
    models: Sequence[Model]
    mix: Mix
    output: Output | None = None
    places: Mapping[Path, Path] | None = None
    averages: Sequence[Copy] = ()
    excluded: Collection[Path] = ()
    included: Collection[Path] = ()
    known_steps: Sequence[StepNumber | None] | None = None
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    summary: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> list[Checkpoint]:
        return [model.checkpoint for model in self.models]

    @functools.cached_property
    def steps(self) -> list[StepNumber | None]:
        """Each input's step, by its name or else by its own counter."""
        named = self.known_steps or steps_in_names([model.path for model in self.models])
        return [*named] if named else [checkpoint.step() for checkpoint in self.inputs]

    @functools.cached_property
    def shares(self) -> list[float]:
        """Each input's share of the result. `rebuild` may take several sources from one."""
        row = np.asarray(self.mix.rows, float)[0].tolist()
        if self.mix.sources is self.models:
            return row
        pairs = list(zip(self.mix.sources, row, strict=True))
        return [sum(x for source, x in pairs if source.path == each.path) for each in self.models]

    @functools.cached_property
    def template(self) -> Stored | None:
        last = self.models[-1] if self.models else self.mix.last
        return self.output and template_for(self.output, last)

    @property
    def writes_a_folder(self) -> bool:
        if self.template is not None:
            return self.template.is_folder
        return self.output is not None and self.output.format.name in ("orbax", "zarr")

    @functools.cached_property
    def wider_than_their_model(self) -> set[Path]:
        """The leaves in the mix, such as a router's, that are kept wider than the rest."""
        if self.request.dtype is None or not self.models:
            return set()
        last = self.models[-1]
        by_model: dict[object, dict[Path, Leaf]] = {}
        for path, leaf in last.leaves.items():
            group = last.checkpoint.layout.group_of[last.origin(path)]
            is_python_number = leaf.shape == () and leaf.dtype.itemsize == 8
            if leaf.dtype.kind == "f" and not is_python_number:
                model = group.of if group.role == "statistics" else group.branch
                by_model.setdefault(model if self.places else None, {})[path] = leaf
        wider = set()
        for leaves in by_model.values():
            sizes: Counter[int] = Counter()
            for leaf in leaves.values():
                sizes[leaf.dtype.itemsize] += leaf.size
            usual = max(sorted(sizes), key=sizes.__getitem__)
            wider |= {path for path, leaf in leaves.items() if leaf.dtype.itemsize > usual}
        return wider

    @functools.cached_property
    def casts(self) -> dict[Path, DType]:
        """The new type of each leaf of the output that `dtype` applies to."""
        dtype = self.request.dtype
        if dtype is None:
            return {}
        spared = self.wider_than_their_model.intersection(self.excluded)
        if self.places is None:
            leaves = self.mix.last.leaves
            return {
                x: dtype for x, leaf in leaves.items() if leaf.dtype.kind == "f" and x not in spared
            }
        last = self.inputs[-1]
        masters = {path for master in last.layout.masters for path in master.stand_ins.values()}
        casts = {}
        for place, path in self.places.items():
            leaf = last.stored.leaves[place]
            is_setting = not last.stored.has_names and leaf.shape == ()  # Such as a dropout's rate.
            if (
                leaf.dtype.kind == "f"
                and not is_setting
                and path not in spared
                and place not in masters
            ):
                casts[place] = dtype
        return casts

    @functools.cached_property
    def final_mix(self) -> Mix:
        """The mix that gives every leaf of the output, by its path there."""
        mix = self.mix
        if self.places is None:
            mix = dataclasses.replace(mix, dtypes={**mix.dtypes, **self.casts})
        else:
            mix = _splice_into_checkpoint(mix, self.inputs[-1], self.places, self.casts)
        if (np.asarray(mix.rows) < 0).any():
            mix = dataclasses.replace(mix, variances=variances_in(mix.last.leaves))
        return mix

    @functools.cached_property
    def result(self) -> Result:
        """What the output's format is given to write."""
        mix = self.final_mix
        paths = {path: path for path in (self.template.leaves if self.template else mix.types)}
        result = Result(mix, paths, None, self.metadata, self.record(), self.request.dtype)
        if self.models and self.places is None:  # Then no template gives these.
            last = self.models[-1]
            metadata = {**last.metadata, **self.metadata}
            result = dataclasses.replace(result, tree=last.tree, metadata=metadata)
        return result

    def record(self) -> dict[str, Any]:
        """What the output was made from. It is a stored format, and has no path or time."""
        request = self.request
        names = [
            absolute(x.path).name if x.path.name in ("", "..") else x.path.name for x in self.models
        ]
        options = {
            "item": request.item,
            "ema": request.ema,
            "dtype": request.dtype and request.dtype.name,
            "include": list(request.include),
            "exclude": sorted(map(name_of, self.excluded))
            if request.mask
            else list(request.exclude),
        }
        record = {
            "version": 1,
            "ema_jax": __version__,
            "inputs": [
                {"name": name, "step": step, "weight": share}
                for name, step, share in zip(names, self.steps, self.shares, strict=True)
            ],
            "options": {name: value for name, value in options.items() if value},
            **self.summary,
        }
        if self.writes_a_folder:  # So that --force can tell if someone has added to it.
            record["entries"] = sorted(entries_of_output(self.template))
        return record


def plan(inputs: Sequence[Checkpoint], weights: Sequence[float] | None, request: Request) -> Recipe:
    """The recipe for a weighted mean of checkpoints. With None for `weights`, a plain mean."""
    shares = _shares(weights, len(inputs))
    last = inputs[-1]
    output = None
    if request.output is not None:
        output = output_for(request.output, request.format, last.stored, request.item)
    averages = _stored_averages(inputs, request.item) if request.ema else []
    is_whole = output is not None and output.is_whole

    if request.model_of is not None:
        models = [request.model_of(checkpoint) for checkpoint in inputs]
    elif is_whole and not (request.ema and request.item):
        return _plan_every_model(inputs, shares, request, output, averages)
    elif request.ema:
        models = [each.model() for each in averages]
    else:
        models = [checkpoint.model(request.item) for checkpoint in inputs]

    models = _with_tied_weights(models)
    included, excluded = _flagged(models[-1].leaves, models[-1].leaves, request)
    copies = [each.average for each in averages]
    if request.replaced is not None:
        copies = request.replaced(models[-1])
    recipe = Recipe(
        request,
        models,
        Mix(models, shares[np.newaxis], copied=excluded),
        output,
        averages=copies,
        excluded=excluded,
        included=included,
    )
    if not is_whole:
        return recipe
    if averages:
        _check_weights_are_known(averages[-1])
    return dataclasses.replace(
        recipe, places=_places_of(models[-1], copies[-1:] if averages else copies)
    )


def _plan_every_model(
    inputs: Sequence[Checkpoint],
    shares: np.ndarray,
    request: Request,
    output: Output | None,
    averages: list[Averaged],
) -> Recipe:
    """Each model of the checkpoint, or of its branch `item`, is averaged with its counterparts."""
    last = inputs[-1]
    everything, in_models = _flag_paths(last, request.item)
    leaves = {path: last.stored.leaves[array.stored_path] for path, array in everything.items()}
    included, excluded = (
        {everything[path].path for path in paths}
        for paths in _flagged(leaves, {path: leaves[path] for path in in_models}, request)
    )

    views: dict[Layout, dict[Path, Path]] = {}
    models = []
    for index, checkpoint in enumerate(inputs):
        if checkpoint.layout not in views:
            views[checkpoint.layout] = _summed_leaves(checkpoint, request.item, included | excluded)
        model = checkpoint.view(views[checkpoint.layout])
        if averages:
            _check_weights_are_known(averages[index])
            stand_ins = dict(averages[index].average.stand_ins)
            for master in checkpoint.layout.masters:
                stand_ins |= {
                    x: stand_ins[raw] for raw, x in master.stand_ins.items() if raw in stand_ins
                }
            model = model.replaced(stand_ins)
        models.append(model)
    models = _with_tied_weights(models)

    paths = models[-1].paths
    for master in last.layout.masters:  # A master copy must go on matching its weights.
        excluded |= {
            paths[x]
            for raw, x in master.stand_ins.items()
            if paths.get(raw) in excluded and x in paths
        }
    if not any(leaf.dtype.is_floating for leaf in models[-1].leaves.values()):
        raise ValueError(f"{last.path} holds no weights to average. Name a branch with --item.")
    # Integers may change their shapes, as a data loader's state does.
    copied = excluded | {
        path
        for model in models
        for path, leaf in model.leaves.items()
        if not leaf.dtype.is_floating
    }
    return Recipe(
        request,
        models,
        Mix(models, shares[np.newaxis], copied=copied),
        output,
        paths,
        averages=[each.average for each in averages],
        excluded=excluded,
        included=included,
    )


def _flag_paths(checkpoint: Checkpoint, item: str | None) -> tuple[dict[Path, Branch], list[Path]]:
    """Each array by the path that flags give it, and the paths of those that a `mask` sees."""
    layout = checkpoint.layout
    arrays = layout.root.arrays if item is None else checkpoint.model(item).branches[0].arrays
    masters = {path for master in layout.masters for path in master.stand_ins.values()}

    def is_in_a_model(array: Branch) -> bool:
        group = layout.group_of[array.stored_path]
        if group.role == "other":  # A trainer's single notes are in none.
            return bool(group.branch.children) or not array.is_scalar
        return group.treatment != "none" and array.stored_path not in masters

    return arrays, [path for path, array in arrays.items() if is_in_a_model(array)] or list(arrays)


def _summed_leaves(
    checkpoint: Checkpoint, item: str | None, flagged: Collection[Path]
) -> dict[Path, Path]:
    """The leaves to replace, with the integers among them, as `{plain path: stored path}`."""
    layout = checkpoint.layout
    named = None if item is None else checkpoint.model(item).branches[0]
    arrays = list((named or layout.root).arrays.values())
    is_all_summed = False
    if (
        named is not None
    ):  # Naming a branch settles what it is, unless it has parts of several kinds.
        groups = {
            layout.group_of[array.stored_path] for array in arrays if array.leaf.dtype.is_floating
        }
        is_all_summed = len(groups) == 1 or not any(group.averaged for group in groups)

    def is_taken(array: Branch) -> bool:
        if is_all_summed or array.stored_path in layout.averaged or array.path in flagged:
            return True
        # Quantised weights are integers, and must be compared.
        return (
            not array.leaf.dtype.is_floating
            and layout.group_of[array.stored_path].treatment != "none"
        )

    taken = {array.stored_path for array in arrays if is_taken(array)}
    for master in layout.masters:
        taken |= {copy for raw, copy in master.stand_ins.items() if raw in taken}
    return {x.path: x.stored_path for x in layout.root.arrays.values() if x.stored_path in taken}


def _flagged(
    everything: Mapping[Path, Leaf], in_models: Mapping[Path, Leaf], request: Request
) -> tuple[set[Path], set[Path]]:
    """The leaves that are included and those that are excluded, which wins."""
    excluded = matching(everything, request.exclude) if request.exclude else set()
    if request.mask is not None:
        excluded.update(request.mask(in_models))
    included = matching(everything, request.include) if request.include else set()
    return {x for x in included if everything[x].dtype.is_floating} - excluded, excluded


def _stored_averages(inputs: Sequence[Checkpoint], item: str | None) -> list[Averaged]:
    latest = the_average(inputs[-1], item)
    found = []
    for checkpoint in inputs[:-1]:
        if latest.average.stand_ins and not checkpoint.layout.averages and item is None:
            raise ValueError(
                f"{checkpoint.path} holds no average, although {inputs[-1].path} does: it was "
                "added later in the run. Choose the later steps with --from, or drop --ema."
            )
        found.append(the_average(checkpoint, item))
    return [*found, latest]


def _check_weights_are_known(averaged: Averaged) -> None:
    if averaged.raw is None:
        raise ValueError(
            f"It is unclear which weights in {averaged.checkpoint.path} {averaged.average.name!r} "
            "is the average of. Name those weights with --item, or write one model."
        )


def _places_of(model: Model, averages: Sequence[Copy]) -> dict[Path, Path]:
    """Where one model's result goes: in place of its weights, and of these copies of them.

    The model may be a whole train state, as a safetensors file is. Then its optimizer stays.
    """
    layout = model.checkpoint.layout
    places = {
        origin: path
        for origin, path in model.paths.items()
        if origin in layout.averaged or not model.leaves[path].dtype.is_floating
    }
    if layout.averaged.isdisjoint(places):  # The user has named what is no model by its labels.
        places = dict(model.paths)
    for each in (*layout.masters, *averages):
        places |= {x: model.paths[raw] for raw, x in each.stand_ins.items() if raw in model.paths}
    return places


def _splice_into_checkpoint(
    mix: Mix, last: Checkpoint, places: Mapping[Path, Path], casts: Mapping[Path, DType]
) -> Mix:
    """A mix of the whole of the last checkpoint, with this mix's leaves in their places."""
    stored = last.stored.leaves
    is_in_place = all(place == path for place, path in places.items())

    def moved(source: Source) -> Source:
        if is_in_place and len(source.leaves) == len(places):
            return source  # No copy, since a hundred inputs may have millions of leaves.
        leaves = {x: source.leaves[path] for x, path in places.items() if path in source.leaves}
        return dataclasses.replace(source, leaves=leaves)

    *others, final = map(moved, mix.sources)
    summed = {place for place, path in places.items() if path not in mix.copied}
    leaves = {**stored, **final.leaves}
    # A residual is what rounding lost from one average, so it does not belong to another.
    for average, residual in last.layout.residuals.items():
        if average in summed and (others or leaves[average] is not stored[average]):
            leaves[residual] = Zeros(stored[residual])

    earliest = mix.earliest
    return dataclasses.replace(
        mix,
        sources=[*others, dataclasses.replace(final, leaves=leaves)],
        dtypes={place: casts.get(place, stored[place].dtype) for place in places},
        copied=stored.keys() - summed,
        earliest=earliest and functools.cache(lambda: moved(earliest())),
    )


def variances_in(paths: Collection[Path]) -> set[Path]:
    """A normalisation layer's running variances, and each `var` that lies beside a `mean`."""
    names = {name_of(unwrapped_path(path)): path for path in paths}
    found = set()
    for name, path in names.items():
        match = conventions.VARIANCE_BESIDE_MEAN.fullmatch(name)
        if name in conventions.RUNNING_VARIANCE or (match and f"{match[1] or ''}mean" in names):
            found.add(path)
    return found


def _shares(weights: Sequence[float] | None, count: int) -> np.ndarray:
    shares = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if shares.shape != (count,) or not 1e-12 * abs(shares).sum() < shares.sum() < np.inf:
        raise ValueError(
            f"The weights {shares.tolist()} do not suit {count} models. "
            "Give each one finite weight, with a sum above 0."
        )
    return shares / shares.sum()


def _with_tied_weights(models: list[Model]) -> list[Model]:
    """Gives a tied embedding its second name in the files that store it only once."""
    if all(model.leaves.keys() == models[-1].leaves.keys() for model in models):
        return models
    common = set(models[0].leaves).intersection(*(model.leaves for model in models))
    embeddings = sorted(path for path in common if conventions.TIED_WORDS.search(name_of(path)))
    for path in sorted({path for model in models for path in model.leaves} - common):
        holders = [model.leaves for model in models if path in model.leaves]
        if not conventions.TIED_WORDS.search(name_of(path)) or len(holders[0][path].shape) != 2:
            continue
        for embedding in embeddings:
            if all(are_equal(leaves[path], leaves[embedding]) for leaves in holders):
                models = [_with_alias(model, path, embedding) for model in models]
                break
    return models


def _with_alias(model: Model, path: Path, original: Path) -> Model:
    if path in model.leaves:
        return model
    leaves = {**model.leaves, path: model.leaves[original]}
    origins = {**model.origins, path: model.origin(original)}
    return dataclasses.replace(model, leaves=leaves, origins=origins, tree=None)


def entries_of_output(template: Stored | None) -> set[str]:
    """The names directly in an output folder, but for its arrays' and its format's own."""
    if template is None:
        return set()
    names = {*template.side_files, *(part.name for part in template.parts)}
    return {name.partition("/")[0] for name in names}
