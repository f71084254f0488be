"""Comparing the files beside the weights, which say what the weights mean."""

import contextlib
import json
import pathlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.adapters import MERGE, lora_scale
from ema_jax._files.formats.base import Stored
from ema_jax._files.labels.files import label_by_name, label_files, unreadable_parts
from ema_jax._files.models import Model
from ema_jax._files.plan import Plan
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.files import File, Span
from ema_jax._files.storage.listing import Folder
from ema_jax._files.storage.locations import Location, is_remote
from ema_jax._text import some_of, warn

_LARGEST = 200 << 20  # Bytes. No config or vocabulary is larger.
_OBJECTS = "adapter_config.json", "tokenizer.json", "tokenizer_config.json"
_MERGE = f"So equal factors have unequal effects. {MERGE}"


def check_side_files(plan: Plan) -> None:
    """Refuses models whose weights mean different things, and warns of other differences.

    Of an item, only the files in its own folder count.
    """
    models = plan.models
    is_item = plan.request.item is not None
    is_whole = plan.output is not None and plan.output.is_whole
    duplicates = [x.name for x in label_files(plan.inputs[-1].stored) if x.role == "duplicate"]
    if is_whole and duplicates:
        warn(
            f"The output leaves out {', '.join(duplicates)}: in {models[-1].path} these hold the "
            "weights a second time, and a copy would be the last model, not the average."
        )
    if len(models) == 1:
        return
    if is_whole and not is_item:
        _refuse_unreadable_parts([each.stored for each in plan.inputs])
    *others, last = each_of(
        lambda model: _side_files(model, is_item), models, overlap=is_remote(models[-1].path)
    )
    differences: dict[str, str] = {}
    for name, span in last.items():
        spans = [each[name] for each in others if name in each]
        spans = [other for other in spans if other.file.path != span.file.path]
        content = span.read() if spans else b""
        for other in spans:
            if other.size != span.size or other.read() != content:
                with _reading(other.file.path, span.file.path):
                    keys = _compare(name, other, span, is_stacked=bool(plan.new_files))
                if keys:
                    differences.setdefault(name, f"{name} at {keys} ({other.file.path})")
    for model in models[:-1]:
        with _reading(model.path, models[-1].path):
            _check_stored_scales(model, models[-1])
    if differences:
        warn(
            f"The inputs' settings differ from those of {models[-1].path}: "
            f"{'; '.join(differences.values())}. Check that they are checkpoints of one model."
        )


@contextlib.contextmanager
def _reading(first: Location, second: Location) -> Iterator[None]:
    """Names the files if their settings have other types than their library writes."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(
            f"{first} or {second} has a setting of the wrong type ({error}). Restore a copy."
        ) from None


def _side_files(model: Model, is_item: bool) -> dict[str, Span]:
    stored = model.checkpoint.stored
    home = model.home
    found = stored.all_side_files()
    if not stored.format.is_folder and conventions.has_main_stem(stored.path.name):
        beside = Folder(stored.path.parent).visible.items()
        found = {name: entry.whole for name, entry in beside if isinstance(entry, File)}
    if is_item and home is not None and stored.parts:
        folder = pathlib.PurePosixPath(home.name).parent
        found = {x: span for x, span in found.items() if pathlib.PurePosixPath(x).parent == folder}
    names = [name for name in found if label_by_name(name)[0] in ("config", "tokenizer")]
    return {name: found[name] for name in names if found[name].size < _LARGEST}


def _compare(name: str, other: Span, last: Span, *, is_stacked: bool) -> str:
    """Of two files that differ: raises if that makes the mean wrong, or else lists the keys."""
    base = name.rpartition("/")[2]
    if base in conventions.TOKENIZER_MODELS:
        raise ValueError(
            f"The tokenizers {other.file.path} and {last.file.path} differ, so their token ids "
            "may too. If the ids are the same, copy one of the files over the other."
        )
    contents = [_content(base, span) for span in (other, last)]
    paths = other.file.path, last.file.path
    if base in conventions.VOCABULARIES:
        fix = "Their embeddings' rows mean different tokens. Give both one tokenizer first."
        _refuse_unlike("id of the token", paths, (_token_ids(base, x) for x in contents), fix)
        if base not in conventions.CONFIGS:  # tokenizer_config.json is both.
            return ""
    if base == conventions.PEFT_CONFIG and is_stacked:
        tokens = ({x: each.get(x) for x in conventions.PEFT_LAYOUT_KEYS} for each in contents)
        _refuse_unlike("adapter's", paths, tokens, MERGE)
        contents = [{"base": each.get("base_model_name_or_path")} for each in contents]
    elif base == conventions.PEFT_CONFIG:
        _refuse_unlike("adapter's", paths, map(_adapter_scale, contents, paths), _MERGE)
    labels = [_label_ids(content) for content in contents]
    shared = labels[0].keys() & labels[1].keys()
    fix = "Their heads' rows mean different classes. Put the labels in one order first."
    _refuse_unlike("id of the label", paths, ({x: ids[x] for x in shared} for ids in labels), fix)
    keys = _differing_keys(contents[0], contents[1])
    return some_of(map(repr, keys), 6)


def _refuse_unlike(
    what: str, paths: Sequence[Location], entries: Iterable[dict[Any, Any]], fix: str
) -> None:
    """Refuses two files whose entries differ."""
    first, second = entries
    for key in sorted(first.keys() | second.keys()):
        if first.get(key) != second.get(key):
            one, two = (repr(each[key]) if key in each else "absent" for each in (first, second))
            raise ValueError(
                f"The {what} {key!r} is {one} in {paths[0]} but {two} in {paths[1]}. {fix}"
            )


def _content(name: str, span: Span) -> Any:
    if name.endswith(".txt"):
        return _lines(span)
    return span.json_object() if name in _OBJECTS else span.json()


def _lines(span: Span) -> dict[str, int]:
    """A vocabulary whose ids are the numbers of its lines."""
    text = span.read().decode("utf-8-sig", "surrogateescape")
    return {token: index for index, token in enumerate(re.split(r"\r?\n", text.rstrip("\r\n")))}


def _token_ids(name: str, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict):
        tokens = content if isinstance(content, list) else [content]
        return {str(token): index for index, token in enumerate(tokens)}
    if name == "tokenizer_config.json":
        added = content.get("added_tokens_decoder") or {}
        return {token["content"]: int(index) for index, token in added.items()}
    if name != "tokenizer.json":
        return content
    vocabulary = (content.get("model") or {}).get("vocab") or {}
    if isinstance(vocabulary, list):  # A unigram model lists each token with its score.
        vocabulary = {entry[0]: index for index, entry in enumerate(vocabulary)}
    return vocabulary | {
        token["content"]: token["id"] for token in content.get("added_tokens") or ()
    }


def _label_ids(config: Any) -> dict[str, Any]:
    labels = config.get("id2label") if isinstance(config, dict) else None
    return {str(label): index for index, label in (labels or {}).items()}


def _adapter_scale(config: Any, path: Location) -> dict[str, Any]:
    """An adapter's scale, and where it adds rows."""
    for key in ("r", "lora_alpha", "alpha"):
        if not isinstance(value := config.get(key), int | float | None):
            raise ValueError(f"The adapter's {key!r} is {value!r} in {path}. Write it as a number.")
    alpha_key = "lora_alpha" if "lora_alpha" in config else "alpha"
    scale = lora_scale(config, config.get(alpha_key) or 0, config.get("r") or 1)
    scales = {f"scale ({alpha_key}, r and use_rslora)": scale}
    for key in ("alpha_pattern", "trainable_token_indices"):
        if config.get(key):
            scales[key] = config[key]
    return scales


def _check_stored_scales(*pair: Model) -> None:
    """diffusers keeps each adapter's config in the safetensors file, as `<part>.<key>`."""

    def scales_in(text: str) -> dict[str, Any]:
        names = "lora_alpha", "use_rslora", "alpha_pattern"
        return {key: x for key, x in json.loads(text).items() if x and key.split(".")[-1] in names}

    texts = [model.checkpoint.stored.metadata.get("lora_adapter_metadata", "") for model in pair]
    if all(texts) and texts[0] != texts[1]:
        _refuse_unlike("adapter's", [model.path for model in pair], map(scales_in, texts), _MERGE)


def _differing_keys(first: Any, second: Any, prefix: str = "") -> list[str]:
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        is_same = json.dumps(first) == json.dumps(second) or first == second  # NaN is not itself.
        return [] if is_same else [prefix.rstrip("/")]
    keys = []
    for key in filter(second.__contains__, first):  # A library's new version may add a key.
        values = [first[key], second[key]]
        if str(key) in conventions.UNORDERED_KEYS:
            values = [sorted(map(str, x)) if isinstance(x, list) else x for x in values]
        if str(key) not in conventions.BOOKKEEPING_KEYS:
            keys += _differing_keys(values[0], values[1], f"{prefix}{key}/")
    return keys


def _refuse_unreadable_parts(checkpoints: Sequence[Stored]) -> None:
    """A part that cannot be read can only be copied, which is right only if it never changed."""
    *others, last = checkpoints
    files = last.all_side_files()
    for name, error in unreadable_parts(last).items():
        for file, span in files.items():
            if file != name and not file.startswith(f"{name}/"):
                continue
            if not all(_is_same(other.all_side_files().get(file), span) for other in others):
                raise ValueError(
                    f"{name} differs among the inputs, and cannot be averaged. {error} Or move it "
                    "out of the last input, or average one part alone with --item."
                )


def _is_same(first: Span | None, second: Span) -> bool:
    if first is None or first.size != second.size:
        return False
    return all(a == b for a, b in zip(first.blocks(), second.blocks(), strict=True))
