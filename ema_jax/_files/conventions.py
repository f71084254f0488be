"""Every name that we know, with the library that writes it.

The keys within a format or a config are with the code that reads it, and the fields by which
`chains` follows optax's wrappers are there.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple


class Names:
    """Whole names, given as `{regular expression: the library that writes it}`."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._libraries = list(table.values())
        self._pattern = "|".join(f"(?P<_{n}>{pattern})" for n, pattern in enumerate(table))

    @functools.cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self._pattern)

    def __contains__(self, name: str) -> bool:
        return self._regex.fullmatch(name) is not None

    def library(self, name: str) -> str | None:
        match = self._regex.fullmatch(name)
        return self._libraries[int(match.lastgroup[1:])] if match and match.lastgroup else None


class States:
    """States, by their fields. One that ends in `?` may hold no array, and is then not stored."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._states = []
        for text, library in table.items():
            needed = {field for field in text.split() if not field.endswith("?")}
            self._states.append((needed, set(text.replace("?", "").split()), library))

    def library(self, keys: Collection[str]) -> str | None:
        """Whose state has these fields, if anyone's."""
        for needed, known, library in self._states:
            if len(needed) <= len(keys) <= len(known) and needed <= set(keys) <= known:
                return library
        return None


# ---- Branches of a checkpoint ----

KERAS_WEIGHTS = "trainable_variables"
WEIGHTS = Names(
    {
        "params": "Flax",
        "model": "NNX and Levanter",
        "model_params": "Tunix",
        "(model_)?state_dict": "PyTorch",
        KERAS_WEIGHTS: "Keras",
    }
)
HAIKU_STATE = "state"
COLLECTIONS = "collections"  # Each child is one of Flax's.
STATISTICS = Names(
    {
        "batch_stats": "Flax",
        "model_state": "Scenic",
        COLLECTIONS: "ema_jax and Kauldron",
        HAIKU_STATE: "Haiku",
        "non_trainable_variables": "Keras",
    }
)
STATISTIC_LEAVES = Names(
    {"mean|var": "Flax", "running_(mean|var)": "PyTorch", "average|hidden": "Haiku"}
)
STEP_COUNTERS = Names({r"(\w+_)?steps?|epoch|iteration|count|t": "many"})
METRICS = Names({"metrics_variables": "Keras"})

KERAS_OPTIMIZER_VARIABLES = "optimizer_variables"
OPTIMIZER = Names(
    {
        "opt_state": "Flax",
        "optimizer_state(_dict)?": "Tunix and PyTorch",
        KERAS_OPTIMIZER_VARIABLES: "Keras",
        "param_states": "flax.optim",
    }
)
# A layer may have these names too, so they count only beside weights or a step, or for a file.
OPTIMIZER_OR_LAYER = Names({r"optimizer(_\d+)?": "NNX and accelerate", "opt|optim": "big_vision"})
MOMENTS = Names(
    {
        "mu|nu|trace|m|v": "optax",
        "exp_avg(_sq)?|momentum(_buffer)?|square_avg": "PyTorch",
        "velocity|grad_ema|grad_sq_ema": "Keras and flax.optim",
    }
)
OPTIMIZER_STATES = States(
    {
        **dict.fromkeys(
            [
                "trace",
                "count? nu",
                "count? mu nu",
                "count mu",
                "count mu nu nu_max",
                "count mu? ns_coeffs",
                "count mu nu hessian_fn_state",
                "count count_m2 m1 m2 nu",
                "count v_row v_col v",
                "count grad_acc",
                "count grad_sum_sq s x0",
                "count params updates diff_params_memory diff_updates_memory weights_memory",
                "count base_optimizer_state? projector",
                "count base_optimizer_state? r m v s x0",
                "count exp_avg exp_avg_sq? barf gamma lb",
                "count exp_avg exp_avg_sq grad_sum params0? estim_lr numerator_weighted",
                "count scale best_value plateau_count cooldown_count avg_value",
                "count ema_decay mean_grads_ema variance_grads_ema",
                "e_g e_x",
                "m v n g t",
                "m n t",
                "sum_of_squares",
                "step_sizes prev_updates",
                "is_initial_step previous_gradient",
                "init_params max_dist grad_sum_of_squares",
                "init_params max_dist is_init_step sum_sq_norm_grads",
                "init_params weighted_sq_norm_grads estim_sq_dist",
                "init_particles cumulative_gradients scale subgradients reward",
                "learning_rate value grad? info",
                "micro_step ready avg_grad",
                "micro_step ready mean_grads sum_sq_diff_grads",
                "mini_step gradient_step inner_opt_state? acc_grads skip_state?",
                "notfinite_count last_finite total_notfinite inner_state?",
                "steps_since_sync fast_state?",
                "steps_since_sync opt_state? adv_state? cache?",
                "b1 weight_sum step_count max_lr base_optimizer_state? z",
                "measurements measure_states?",
                "measurement",
            ],
            "optax",
        ),
        "ema_step ema_rate? ema_params ema_residual? ema_skipped?": "ema_jax",
        "count hyperparams hyperparams_states? inner_state?": "optax.inject_hyperparams",
        "count ema_params": "Kauldron",
        "scale fin_steps": "Flax's DynamicScale",
        "loss_scale counter min_loss_scale?": "jmp",
    }
)
OPTAX_EMA = States({"count ema": "optax.ema"})  # Of updates in a chain, and else of anything.
SCHEDULE_FREE = States({"b1 weight_sum step_count? max_lr? base_optimizer_state? z": "optax"})

# Keras's HDF5 files name a group after the attribute that holds it, and a layer after its class.
KERAS_LAYERS = Names({"_?layers|_layer_checkpoint_dependencies": "Keras"})
KERAS_VARIABLES = "vars"
KERAS_COMPILED_OPTIMIZER = "optimizer"
KERAS_OPTIMIZER = Names({r"(\w+_)?optimizer": "Keras", "optimizer_weights": "Keras 2"})
KERAS_METRICS = Names({r"(\w*_)?metrics": "Keras"})
KERAS_AVERAGE_SUFFIX = "_average"  # Of a `use_ema` variable, where variables are stored by name.

# ---- Leaves, by the end of their names ----

RUNNING_VARIANCE = Names(
    {
        r"(.*[/.])?running_var": "PyTorch",
        r"(.*[/.])?moving_var(iance)?(:0)?": "Keras",
        r"(.*/)?batch_normalization(_\d+)?/vars/3": "Keras",
        r"(.*/)?var_ema/(average|hidden)": "Haiku",
        r"(.*/)?batch_stats/(.*/)?var": "Flax",
    }
)
# PyTorch's `weight_mask` beside `weight_orig`, or a parametrization's `_u` below `original`.
BUFFER_BESIDE_ORIGINAL = re.compile(r"(\w*)_(?:mask|u|v)")
VARIANCE_BESIDE_MEAN = re.compile(r"(.*[/._])?(?<!log_)var(iance)?")
# The left factor of LoRA's product comes first.
LORA_FACTORS = {
    ("lora_B", "lora_A"): "PEFT",
    ("lora_embedding_B", "lora_embedding_A"): "PEFT",
    ("lora_up", "lora_down"): "Kohya",
    ("lora.up", "lora.down"): "diffusers",
    ("lora_a", "lora_b"): "Flax",
    ("lora_kernel_a", "lora_kernel_b"): "Flax",
}
LYCORIS_FACTOR = re.compile(r"(.*)(hada|lokr)_(?:w[12](?:_[ab])?|t[12])(.*)")
KOHYA_FACTOR = re.compile(r"(.*)\.(lora_up\.weight|hada_w1_a|lokr_w1(_a)?)")

# ---- Files ----

ORBAX_TREE_FILE = "_METADATA"
ORBAX_STEP_FILE = "_CHECKPOINT_METADATA"
ORBAX_COMMIT_FILE = "commit_success.txt"
ORBAX_FILES = frozenset({ORBAX_TREE_FILE, ORBAX_STEP_FILE, ORBAX_COMMIT_FILE})
ORBAX_COMMIT_TEXT = b"Checkpoint commit was successful"
LEVANTER_STEP_FILE = "metadata.json"
TRAINER_STATE_FILE = "trainer_state.json"  # transformers writes it last.
FOLLOW_STATE_FILE = ".ema-jax-follow.json"
TRACKER_MANIFEST = "posthoc.json"
PEFT_FILE = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
FLAX_MODEL_FILE = "flax_model.msgpack"
# Hugging Face's and MLX's, the best first.
MAIN_STEMS = "model", "diffusion_pytorch_model", "adapter_model", "adapters"

# A reader takes a folder for finished once these are in it, so a bucket gets them last.
MARKS = Names(
    {
        r"commit_success\.txt": "Orbax",
        r"\.zarray|zarr\.json|manifest\.ocdbt": "tensorstore",
        r"metadata\.json": "Levanter",
        r"trainer_state\.json|.*\.index(\.\w+)?\.json": "transformers",
    }
)
FILES_OF_ONE_CHECKPOINT = Names(
    {
        "_METADATA|_CHECKPOINT_METADATA": "Orbax",
        r"model_index\.json": "diffusers",
        r"modules\.json": "sentence-transformers",
    }
)
RESUME_FILES = Names(
    {
        r"trainer_state\.json|training_args\.bin|rng_state(_\d+)?\.pth": "transformers",
        r"(optimizer|scheduler|scaler)(_\d+)?\.(pt|bin)": "transformers",
        r"optimizer(_\d+)?(\.(safetensors|msgpack|npz|pth|pkl))?": "a trainer",
        r"(sampler|dl_state_dict)(_\d+)?\.bin": "accelerate",
        "training_state": "LeRobot",
        r"(random_states|custom_checkpoint)_\d+\.pkl": "accelerate",
    }
)
# These hold the model beside them again, for another runtime.
EXPORTS = Names(
    {
        r"onnx|openvino|coreml|.*\.(onnx.*|tflite)": "Optimum",
        r".*\.gguf": "llama.cpp",
        "original": "Llama",
        r"global_step\d+": "DeepSpeed",
        "pytorch_model_fsdp.*": "accelerate",
    }
)
MODEL_CONFIGS = Names({r"config\.json": "transformers", r"adapter_config\.json": "PEFT"})
CONFIGS = Names(
    {
        r".*config.*\.json": "transformers",
        r"modules\.json": "sentence-transformers",
        r"model_index\.json": "diffusers",
        r"(.*/)?assets/.*\.json": "openpi",
        "config/metadata": "Orbax",
    }
)
TOKENIZER_MODELS = Names({r".*\.(model|spm)": "SentencePiece", r".*\.tiktoken": "tiktoken"})
VOCABULARIES = Names(
    {r".*vocab.*\.(json|txt)|(added_tokens|tokenizer|tokenizer_config)\.json": "transformers"}
)
# What a library needs beside one model's weights.
COMPANIONS = Names(
    {
        r".*config\.json|.*\.py|chat_template.*": "transformers",
        r"tokenizer.*|.*vocab.*|merges\.txt|bpe\.codes|normalizer\.json": "tokenizers",
        r".*_tokens.*\.json|.*\.(model|spm|tiktoken)": "tokenizers",
    }
)
COMPANION_FOLDERS = Names({"additional_chat_templates": "transformers"})
LOADED_STEMS = Names({"|".join(MAIN_STEMS): "transformers", "pytorch_lora_weights": "diffusers"})
CLUTTER = Names(
    {
        r"\._.*|\.DS_Store": "macOS",
        r"\.(nfs|fuse_hidden).*": "NFS and FUSE",
        r"\.ema-jax-.*": "ema_jax",
    }
)
# Keys in which the configs of one model may differ.
BOOKKEEPING_KEYS = Names(
    {
        "_.*|.*_version|(torch_)?dtype|use_cache|gradient_checkpointing": "transformers",
        "name_or_path|is_local|local_files_only|inference_mode": "transformers and PEFT",
        "(optimization_|global_)?step|epoch": "diffusers",
        "name|shared_object_id|keras_history|(input|output)_layers|compile_config": "Keras",
    }
)
PEFT_LAYOUT_KEYS = "trainable_token_indices", "layer_replication"  # Where its weights apply.
UNORDERED_KEYS = Names({"target_modules|exclude_modules|modules_to_save": "PEFT"})

_SAFETENSORS = re.compile(r"(.*?)(\.[^.]+)?\.safetensors(\.index(\.[^.]+)?\.json)?", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)(\.[^.]+)?\.safetensors$", re.IGNORECASE)
_WEIGHTS_SUFFIX = re.compile(
    r"\.(safetensors|msgpack|flax|npz|eqx|(weights\.)?h5|keras|bin|pth?|ckpt|pkl|pickle|distcp"
    r"|onnx([._]data)?|gguf|ot|tflite|pb|mlmodel|pdparams)(\.index(\.[^.]+)?\.json)?$",
    re.IGNORECASE,
)
_COPY_MARKS = re.compile(r"-\d+-of-\d+|\.(fp|bf|float|bfloat|int)\d+\b|(?<=^consolidated)\.\d+")
_FRAMEWORK = re.compile(r"(pytorch|tf|flax|rust|openvino)_(?=model)")


class SafetensorsName(NamedTuple):
    """The name of a safetensors file or index, taken apart."""

    stem: str
    variant: str  # Such as '.fp16'.
    is_index: bool


def safetensors_name(name: str) -> SafetensorsName | None:
    match = _SAFETENSORS.fullmatch(name)
    return match and SafetensorsName(match[1], match[2] or match[4] or "", bool(match[3]))


def has_main_stem(name: str) -> bool:
    """Whether a library would take this file for its folder's own model."""
    parsed = safetensors_name(name)
    return parsed is not None and parsed.stem in MAIN_STEMS


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


def has_weights_suffix(name: str) -> bool:
    """Whether the suffix is one for weights, in a format that is read or not."""
    return bool(_WEIGHTS_SUFFIX.search(name))


def without_suffix(name: str) -> str:
    return _WEIGHTS_SUFFIX.sub("", name)


def model_stem(name: str) -> str:
    """What all the copies of one model share, whatever their shard, precision or framework."""
    stem = _COPY_MARKS.sub("", without_suffix(name))
    return "model" if stem == "consolidated" else _FRAMEWORK.sub("", stem)


# ---- The entries of a run ----

# The word just before a number, which says what it counts.
STEP_WORDS = Names(
    {r"\w*(step|iter(ation)?|update)s?|checkpoint|ckpt|chkpt": "many", "ba": "Composer"}
)
EPOCH_WORDS = Names({"epoch|ep": "many"})
# Such a number tells runs apart, even where it is the only one that varies.
RUN_WORDS = Names({"seed|run|exp|trial|fold|rank|stage|lr|loss": "many"})
STEP_FOLDERS = Names(
    {
        r"(?i:(tmp[-_])?((checkpoint|ckpt|step|epoch|iter)[a-z.]*[-_=]?)?\d+(-tmp)?)": "many",
        r".*\.orbax-checkpoint-tmp.*": "Orbax",
        r"\d+_adapters": "MLX",
    }
)
UNFINISHED = Names(
    {
        r".*\.orbax-checkpoint-tmp.*": "Orbax",
        r"tmp[-_].*": "transformers",
        r".*[._](tmp|part|gda)": "Flax",
    }
)
RUN_FOLDERS = Names({"checkpoints": "MaxText and Kauldron"})  # Within the folder of a job.
BIG_VISION_STEP = re.compile(r"(.*)-(\d{9})(-tmp)?")  # With `-tmp` it is whole, but short-lived.

# ---- Words within the names of branches and leaves ----

AVERAGE_WORDS = frozenset({"ema", "average", "averaging"})
WEIGHT_WORDS = frozenset({"params", "param", "parameters", "weights", "model"})
MASTER_WORD = "master"
_COPY_WORDS = WEIGHT_WORDS | AVERAGE_WORDS | {MASTER_WORD, "target", "teacher"}
_MOMENT_WORDS = frozenset(
    {"grad", "grads", "gradient", "gradients", "update", "updates", "sq", "square", "squared"}
    | {"moment", "momentum", "velocity", "variance", "adam", "mu", "nu", "m", "v", "mask"}
)
TIED_WORDS = re.compile(r"lm_head|embed|shared|decoder|wte|output")
SCALE_WORDS = re.compile(r"scale|absmax|scb|zero_?point|qzeros", re.IGNORECASE)
PACKED_WORDS = re.compile(r"weight|kernel|qvalue|packed|blocks|\bw\b", re.IGNORECASE)

_DENIED_EMA = re.compile(r"(?<![a-z])(non?|not|without)[-_.]?ema")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def words_in(name: str) -> set[str]:
    """The words and numbers of a name in any style. `non_ema` does not have the word ema."""
    lowered = _DENIED_EMA.sub("", _WORD_START.sub("_", name).lower())
    return set(re.findall(r"[a-z]+|\d+", lowered))


def names_a_moment(name: str) -> bool:
    return bool(words_in(name) & _MOMENT_WORDS)


def names_an_average(name: str) -> bool:
    return bool(words_in(name) & AVERAGE_WORDS) and not names_a_moment(name.rpartition("/")[2])


def names_a_copy(name: str) -> bool:
    """Whether a mirror of the weights with this name holds weights, and not their moments."""
    key = name.rpartition("/")[2]
    return names_an_average(name) or (bool(words_in(key) & _COPY_WORDS) and not names_a_moment(key))
