"""A recipe: all that one request will do, as data.

`average`, `load`, `soup`, `rebuild`, `search` and `follow` differ only in the recipe they ask for.
"""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint, Model
from ema_jax._files.dtypes import DType
from ema_jax._files.formats.base import Format, Result, Stored
from ema_jax._files.layout.labels import Copy
from ema_jax._files.mix.leaves import Leaf, leaf_of
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.outputs import Output, template_for
from ema_jax._files.runs import steps_in_names
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.locations import PathLike, absolute
from ema_jax._paths import Path, name_of, unwrapped_path
from ema_jax._version import __version__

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
        return self.output is not None and self.format.is_folder

    @property
    def format(self) -> Format:
        """What writes the output. A folder's template writes its parts, each in its own format."""
        assert self.output is not None
        if self.template is not None and self.template.format.is_folder:
            return self.template.format
        return self.output.format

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

    def _is_in_doubt(self, path: Path) -> bool:
        """Whether a leaf of the mix may be no part of a model, as a replay buffer is not."""
        last = self.models[-1]
        group = last.checkpoint.layout.group_of.get(last.origin(path))
        return group is not None and group.doubt is not None

    @functools.cached_property
    def casts(self) -> dict[Path, DType]:
        """The new type of each leaf of the output that `dtype` applies to."""
        dtype = self.request.dtype
        if dtype is None:
            return {}
        spared = {
            x for x in self.excluded if x in self.wider_than_their_model or self._is_in_doubt(x)
        }
        if self.places is None:
            leaves = self.mix.last.leaves
            return {
                x: dtype for x, leaf in leaves.items() if leaf.dtype.kind == "f" and x not in spared
            }
        last = self.inputs[-1]
        casts = {}
        for place, path in self.places.items():
            leaf = last.stored.leaves[place]
            # Equinox stores settings too, such as a dropout's rate.
            is_setting = not last.stored.format.has_names and leaf.shape == ()
            if (
                leaf.dtype.kind == "f"
                and not is_setting
                and path not in spared
                and place not in last.layout.masters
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

    def identity(self) -> str:
        """Equal for two recipes only if they would write the same, wherever they write it."""
        versions = [checkpoint.stored.version() for checkpoint in self.inputs]
        rows = np.asarray(self.mix.rows).round(12).tolist()
        sources = [source.path.name for source in self.mix.sources]
        form = self.output and (self.output.holds, self.output.format.name)
        facts = [versions, sources, rows, self.record()["options"], self.result.types, form]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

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
            zero = np.zeros((), stored[residual].dtype.numpy)
            leaves[residual] = leaf_of(np.broadcast_to(zero, stored[residual].shape))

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


def entries_of_output(template: Stored | None) -> set[str]:
    """The names directly in an output folder, but for its arrays' and its format's own."""
    if template is None:
        return set()
    names = {*template.side_files, *(part.name for part in template.parts)}
    return {name.partition("/")[0] for name in names} - conventions.ORBAX_FILES
