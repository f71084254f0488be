"""Compiling a step for a TPU v5e or an H100 that is not there. Import this before JAX."""

import os

# Without these the TPU library asks a cloud's metadata server what machine it is on.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["TPU_ACCELERATOR_TYPE"] = "v5litepod-4"
os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
os.environ["TPU_LOG_DIR"] = "disabled"

from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_H100_SXM = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "cuda_compute_capability": "{ major: 9 }",
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def mesh_of(platform: str, chips: int) -> Mesh:
    """Devices that can be compiled for, and cannot run."""
    if platform == "tpu":
        topology = topologies.get_topology_desc("v5e:2x2", "tpu")
    else:
        facts = " ".join(f"{name}: {value}" for name, value in _H100_SXM.items())
        target = (
            f'gpu_device_info {{ {facts} }} platform_name: "CUDA" '
            'device_description_str: "NVIDIA H100 80GB HBM3"'
        )
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=target, topology=f"1x1x{chips}"
        )
    return Mesh(np.array(topology.devices[:chips]), ("data",))


def compiled_step(tx: Any, params: Any) -> jax.stages.Compiled:
    """`tx`'s step on given gradients, donating the weights and the state."""
    weights = jax.tree.leaves(params)[0].sharding
    whole = NamedSharding(weights.mesh, PartitionSpec())
    traced = jax.jit(tx.init).trace(params)
    # Traced types, since they say what is in host memory. An absent GPU's shardings cannot.
    state = jax.tree.structure(traced.out_info).unflatten(traced.jaxpr.out_avals)

    def placed(leaf: Any, sharding: Any) -> NamedSharding:
        if not isinstance(sharding, NamedSharding) or not leaf.ndim:
            return weights if leaf.ndim else whole
        # The compiler would keep AdamW's zeros whole on every chip.
        return sharding.update(spec=weights.spec) if sharding.is_fully_replicated else sharding

    shardings = jax.tree.map(placed, state, traced.lower().compile().output_shardings)

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    arguments = params, state, params
    lowered = jax.jit(
        step, in_shardings=(weights, shardings, weights), donate_argnums=(0, 1), keep_unused=True
    ).lower(*arguments)
    _put_on_host(lowered.compiler_ir(), jax.tree.leaves(arguments))
    return lowered.compile()


def _put_on_host(module: Any, arguments: list[Any]) -> None:
    """Marks the offloaded arguments as the lowering for a real GPU does."""
    function = ir.SymbolTable(module.operation)["main"]
    with module.context:
        marked = []
        for argument, attributes in zip(arguments, function.arg_attrs, strict=True):
            named = {each.name: each.attr for each in ir.DictAttr(attributes)}
            if getattr(argument, "memory_space", None) == jax.memory.Space.Host:
                named["mhlo.memory_kind"] = ir.StringAttr.get("pinned_host")
            marked.append(ir.DictAttr.get(named))
        function.arg_attrs = ir.ArrayAttr.get(marked)
