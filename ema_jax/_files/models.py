"""Viewing one model in a checkpoint: the one that the user names, or else the only one."""

import dataclasses
import functools
import shlex
from collections.abc import Mapping, Sequence

from ema_jax._chains import entries_of
from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.formats.base import Part, Stored
from ema_jax._files.labels.branches import MAIN, Branch, mirrors_of
from ema_jax._files.labels.files import unreadable_parts
from ema_jax._files.labels.layout import Copy, Group, Layout
from ema_jax._files.labels.rules import is_statistics
from ema_jax._files.labels.states import has_step, is_named_weights
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Source
from ema_jax._paths import Path, PyTree, flattened, lies_in
from ema_jax._text import some_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model(Source):
    """A view of some of a checkpoint's leaves, under the keys that a result gives them.

    Attributes:
        checkpoint: All of it.
        origins: Where each leaf belongs in the checkpoint, if that is not its own key.
        branches: The branches that it is made of, the weights first.
        scope: The branch that the user named, if any. In a whole checkpoint only that is averaged.
        is_nested_as_stored: Whether its keys are those of its branches, with none left out.
        average: The stored average that is read in place of its weights.
        stand_ins: For each stored leaf that this average stands for, the stored leaf that is read.
    """

    checkpoint: Checkpoint
    origins: Mapping[Path, Path]
    branches: Sequence[Branch]
    scope: Branch | None = None
    is_nested_as_stored: bool = False
    average: Copy | None = None
    stand_ins: Mapping[Path, Path] = dataclasses.field(default_factory=dict)

    def origin(self, key: Path) -> Path:
        return self.origins.get(key, key)

    def group(self, key: Path) -> Group:
        return self.checkpoint.layout.group_of[self.origin(key)]

    @functools.cached_property
    def keys(self) -> dict[Path, Path]:
        """Each leaf's key in the model, by where it belongs in the checkpoint."""
        return {self.origin(key): key for key in self.leaves}

    @functools.cached_property
    def home(self) -> Part | None:
        """The one file, or one index or folder of arrays, that holds all of it."""
        for part in self.checkpoint.stored.walk():
            start = len(part.prefix)
            is_here = (
                origin[:start] == part.prefix and origin[start:] in part.stored.leaves
                for origin in map(self.origin, self.leaves)
            )
            if not part.stored.parts and all(is_here):
                return part
        return None

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.home.stored.metadata if self.home else {}

    @property
    def tree(self) -> PyTree:
        """The leaves as they were nested, with lists and Flax's wrappers, if that is recorded."""
        if not self.is_nested_as_stored:
            return None
        nodes = {x.key: _stored_node(self.checkpoint.stored, x) for x in self.branches}
        tree = nodes if len(nodes) > 1 else nodes[self.branches[0].key]
        count = sum(isinstance(leaf, Leaf) for leaf in flattened(tree).values())
        return tree if count == len(self.leaves) else None

    def renamed(self, keys: Mapping[Path, Path]) -> "Model":
        """Only the leaves at the values of `keys`, under the new ones."""
        leaves = {new: self.leaves[old] for new, old in keys.items()}
        origins = {new: self.origin(old) for new, old in keys.items()}
        return dataclasses.replace(self, leaves=leaves, origins=origins, is_nested_as_stored=False)

    def reading(self, average: Copy, stand_ins: Mapping[Path, Path]) -> "Model":
        """The same model, with an average's stored leaves read in place of its own."""
        stored = self.checkpoint.stored.leaves
        leaves = {**self.leaves}
        leaves |= {self.keys[x]: stored[copy] for x, copy in stand_ins.items() if x in self.keys}
        return dataclasses.replace(self, leaves=leaves, average=average, stand_ins=stand_ins)


def view(checkpoint: Checkpoint, origins: Mapping[Path, Path], branches: Sequence[Branch]) -> Model:
    """The stored leaves at the values of `origins`, under their keys."""
    stored = checkpoint.stored
    if len(origins) == len(stored.leaves) and all(x == y for x, y in origins.items()):
        leaves = stored.leaves  # No copy, since a hundred inputs may have millions of leaves.
        origins = {}
    else:
        leaves = {key: stored.leaves[origin] for key, origin in origins.items()}
    return Model(
        stored.path,
        leaves,
        check_unchanged=stored.check_unchanged,
        checkpoint=checkpoint,
        origins=origins,
        branches=branches,
    )


def model_of(checkpoint: Checkpoint, branches: Sequence[Branch]) -> Model:
    """One branch's leaves, or those of several under their own keys."""
    origins = _origins(checkpoint.layout, tuple(branches))
    return dataclasses.replace(view(checkpoint, origins, branches), is_nested_as_stored=True)


@functools.lru_cache(1)  # The steps of a run share their layout.
def _origins(layout: Layout, branches: tuple[Branch, ...]) -> dict[Path, Path]:
    spelled = (branch.spelled(with_own_key=len(branches) > 1) for branch in branches)
    return {key: array.stored_path for arrays in spelled for key, array in arrays.items()}


def whole(checkpoint: Checkpoint, item: str | None = None) -> Model:
    """Every leaf, for an output of the whole checkpoint."""
    scope = None if item is None else named_branch(checkpoint, item)
    return dataclasses.replace(model_of(checkpoint, [checkpoint.layout.root]), scope=scope)


def one_model(checkpoint: Checkpoint, item: str | None = None, *, raw: bool = False) -> Model:
    """The branch `item`, or else the checkpoint's model with its statistics."""
    layout = checkpoint.layout
    if item is not None:
        branches = [named_branch(checkpoint, item)]
    elif (branches := default_branches(layout, raw=raw)) is None or not checkpoint.stored.leaves:
        raise _choose_error(checkpoint, f"It is unclear where the weights in {checkpoint.path} are")
    model = model_of(checkpoint, branches)
    if not layout.is_train_state or item is None:  # A Keras file has an optimizer among its layers.
        keys = {key: key for key in model.leaves if model.group(key).role != "optimizer"}
        if 0 < len(keys) < len(model.leaves):
            model = model.renamed(keys)
    return dataclasses.replace(model, scope=None if item is None else branches[0])


def named_branch(checkpoint: Checkpoint, item: str) -> Branch:
    branch = checkpoint.layout.root.at(item)
    if branch is None or not branch.arrays:
        raise _choose_error(checkpoint, f"{checkpoint.path} has no item {item!r}")
    return branch


def default_branches(layout: Layout, *, raw: bool = False) -> list[Branch] | None:
    """What is taken where the user names no item. None, if that is unclear.

    The `raw` weights are those beside the step, where a trainer saves its average under the usual
    name and the train state apart, as openpi does.
    """
    if not layout.is_train_state and not layout.root.is_folder:
        return [layout.root]
    models = layout.models
    if usual := [x for x in models if x.key == MAIN or is_named_weights(x)]:
        beside_a_step = [x for x in usual if raw and x.parent and has_step(x.parent)]
        models = beside_a_step or usual
        least_depth = min(len(x.path) for x in models)
        models = [x for x in models if len(x.path) == least_depth]
    if len(models) != 1:
        return None
    model = models[0]
    while model.is_folder and (MAIN in model.children or len(model.children) == 1):
        model = model.children.get(MAIN) or next(iter(model.children.values()))
    return None if model.is_folder else with_statistics(model)


def with_statistics(weights: Branch) -> list[Branch]:
    """The weights, and the statistics that lie beside them."""
    state = weights.parent
    if state is not None and weights.key == "target":  # flax.optim keeps them in its optimizer.
        state = state.parent or state
    found = [weights]
    for branch in filter(is_statistics, state.children.values() if state else ()):
        found += branch.children.values() if branch.key == conventions.COLLECTIONS else [branch]
    return [branch for branch in found if branch is weights or not weights.lies_in(branch)]


def check_takes_all(model: Model) -> None:
    """Refuses a model that nobody named, if it leaves out arrays other than mirrors of itself."""
    checkpoint = model.checkpoint
    if model.scope is not None or model.average is not None:
        return
    left_out = [
        group
        for group in checkpoint.layout.groups
        if group.role == "unknown" or (group.role == "weights" and group.of is None)
        if any(array.stored_path not in model.keys for array in group.floats)
    ]
    copies = [copy for copy, _ in mirrors_of(model.branches[0])] if left_out else []
    names = [
        str(group.branch)
        for group in left_out
        if not all(x.stored_path in model.keys or any(map(x.lies_in, copies)) for x in group.floats)
    ]
    if names := [*names, *map(repr, unreadable_parts(checkpoint.stored))]:
        first = model.branches[0]
        item = _name_for_item(first)
        raise ValueError(
            f"One model would be {first} alone, and leave out {some_of(names, 12)} of "
            f"{checkpoint.path}. If you mean that, pass --item {shlex.quote(item)} or "
            f"item={item!r}. To keep every part, use --format same."
        )


def _name_for_item(branch: Branch) -> str:
    if branch.key != MAIN or branch.part is None:
        return branch.name
    return f"{branch.name}/{branch.part.path.name.partition('.')[0]}".lstrip("/")


def _choose_error(checkpoint: Checkpoint, problem: str) -> ValueError:
    layout = checkpoint.layout
    branches = [x.branch for x in layout.groups if x.is_averaged or x.role == "unknown"]
    choices = [_name_for_item(x) for x in (*layout.models, *branches) if x.children and x.path]
    unread = next((f" {error}" for error in unreadable_parts(checkpoint.stored).values()), "")
    return ValueError(
        f"{problem}. Choose with --item or `item=`. The choices are: "
        f"{some_of(map(repr, dict.fromkeys(choices)), 20) or 'none'}. To average every model in "
        f"it, use --format same.{unread}"
    )


def _stored_node(stored: Stored, branch: Branch) -> PyTree:
    """None if the format records no nesting, or the branch starts in the middle of a key."""
    rest, array = next(iter(branch.spelled().items()))
    path = array.spelling[: len(array.spelling) - len(rest)] if branch.children else array.spelling
    if branch.children and (*path, *rest) != array.spelling:
        return None
    for part in stored.walk():
        if part.stored.nesting is not None and lies_in(path, part.prefix):
            node = part.stored.nesting
            for key in path[len(part.prefix) :]:
                node = (entries_of(node) or {}).get(key)
            if node is not None:
                return node
    return None
