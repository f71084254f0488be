"""One update of an average: ours, each installed peer's at its best, and the machine's limit."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ema_jax
from benchmarks import trees
from benchmarks.timing import CALLS, Contender, compiled

OURS, NARROW, LIMIT = "ema_update", "ema_update, bfloat16", "flat x += y"


def contenders(shapes: trees.Shapes) -> dict[str, Contender]:
    params, step = trees.filled(shapes), jnp.int32(10_000)
    average = [trees.filled(shapes, 1)]
    narrow = [optax.tree.cast(average[0], jnp.bfloat16)]

    def ours(ema: Any, params: Any, step: Any) -> Any:
        return ema_jax.ema_update(params, ema, step)

    def incremental(ema: Any, params: Any) -> Any:
        return optax.incremental_update(params, ema, 0.001)

    structure, state = nnx.split(nnx.EMA(jax.tree.map(nnx.Param, params), 0.999))
    layout = jax.tree.structure(state)
    del state

    def flax_ema(ema: Any, params: Any) -> Any:  # Split, so nnx.jit's own overhead is left out.
        module = nnx.merge(structure, layout.unflatten(jax.tree.leaves(ema)))
        module.update(jax.tree.map(nnx.Param, params))
        return jax.tree.structure(ema).unflatten(jax.tree.leaves(nnx.state(module)))

    flat = [jnp.ones(trees.size(shapes))]
    return {
        OURS: compiled(ours, average, params, step),
        NARROW: compiled(ours, narrow, params, step),
        "optax.incremental_update": compiled(incremental, average, params),
        "flax.nnx.EMA": compiled(flax_ema, average, params),
        **(_torch_peers(params) if importlib.util.find_spec("torch") else {}),
        LIMIT: compiled(lambda x, y: x + y, flat, jnp.ones(trees.size(shapes))),
    }


def _torch_peers(params: dict[str, jax.Array]) -> dict[str, Contender]:
    import torch
    from torch.optim import swa_utils

    on_gpu = jax.default_backend() == "gpu"
    if jax.default_backend() != "cpu" and not (on_gpu and torch.cuda.is_available()):
        return {}
    model = torch.nn.ParameterList(torch.tensor(np.asarray(x)) for x in params.values())
    model = model.to("cuda" if on_gpu else "cpu")

    def contender(update: Callable[[], Any]) -> Contender:
        def run() -> None:
            for _ in range(CALLS):
                update()
            if on_gpu:
                torch.cuda.synchronize()

        run()
        with torch.profiler.profile(profile_memory=True) as profile:
            update()
        allocated = (
            event.self_device_memory_usage if on_gpu else event.self_cpu_memory_usage
            for event in profile.events()
        )
        held = 2 * sum(x.nbytes for x in params.values())
        return Contender(run, held + sum(max(size, 0) for size in allocated))

    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    peers = {"torch AveragedModel": contender(lambda: averaged.update_parameters(model))}
    if importlib.util.find_spec("timm"):
        from timm.utils import ModelEmaV3

        timm_ema = ModelEmaV3(model, 0.999, foreach=True)
        peers["timm ModelEmaV3"] = contender(lambda: timm_ema.update(model))
    return peers
