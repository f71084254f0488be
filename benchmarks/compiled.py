"""What each option costs on a TPU v5e or an H100, as the compiler counts it. Nothing is run.

Exits with 1 if a count is past its bound.
"""

import argparse
import itertools
import math
import sys
from typing import Any, NamedTuple

from benchmarks import absent  # isort: skip. It sets up JAX's environment.

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import hlo
from benchmarks.timing import print_table
from ema_jax import ema, shard_over, switch_ema

LEAVES, ROWS, COLUMNS = 5, 4096, 8192  # Of each chip, in float32.


class Option(NamedTuple):
    """A transform and its bounds, in bytes a weight."""

    transform: Any
    traffic: float | None  # Beyond AdamW's. None where the count leaves out the trips of a loop.
    scratch: float = 0.1
    skips: bool = False  # Then a skipped step must add no traffic.
    collectives: int = 0
    replicated: bool = False


def options(mesh: Mesh) -> dict[str, Option]:
    return {
        "default": Option(ema(), 8),
        "dtype=bfloat16": Option(ema(dtype="bfloat16"), 8),
        "dtype=float16": Option(ema(dtype="float16"), 8),
        "two averages": Option(optax.chain(ema(0.99), ema(0.9999)), 20),
        "every=8": Option(ema(every=8), 12, skips=True),
        "compensated": Option(ema(compensated=True), 20),
        "compensated, every=8": Option(ema(compensated=True, every=8), 20, skips=True),
        "skip_nonfinite": Option(ema(skip_nonfinite=True), 16, collectives=1),
        "switch_ema": Option(switch_ema(96), 16, 0.5),
        "switch_ema, every=8": Option(switch_ema(96, every=8), 16, 0.5),
        "offload": Option(ema(offload=True), None, 0.5),
        "offload, every=8": Option(ema(offload=True, every=8), None, 0.5, skips=True),
        "shard_over": Option(ema(sharding=shard_over(mesh, "data")), 12, replicated=True),
    }


class Counts(NamedTuple):
    traffic: float
    skipped: float
    scratch: float
    collectives: int


def count(mesh: Mesh, dtype: str, option: Option, shapes: Any = None) -> Counts:
    """The counts of one chip, in bytes for each weight that it holds."""
    shards = 1 if option.replicated else mesh.size
    sharding = NamedSharding(mesh, PartitionSpec(None if option.replicated else "data"))
    # A TPU would prefetch leaves below 128 MiB into its fast memory, and count them twice.
    shapes = shapes or [(ROWS * 4 // jax.numpy.dtype(dtype).itemsize, COLUMNS)] * LEAVES
    params = [
        jax.ShapeDtypeStruct((rows * shards, *rest), dtype, sharding=sharding)
        for rows, *rest in shapes
    ]
    compiled = absent.compiled_step(optax.chain(optax.adamw(1e-3), option.transform), params)
    weights, memory = sum(map(math.prod, shapes)), compiled.memory_analysis()
    program = hlo.Program(compiled.as_text())
    # A result that reuses no donated buffer is scratch by another name.
    scratch = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    # The GPU's compiler gives no count of its own.
    traffic = (compiled.cost_analysis() or {}).get("bytes accessed") or program.traffic(True)
    skipped = program.traffic(False)
    return Counts(traffic / weights, skipped / weights, scratch / weights, program.collectives())


def table(mesh: Mesh, dtype: str, names: list[str]) -> list[str]:
    """Prints the counts, and returns those that are past their bounds."""
    alone = count(mesh, dtype, Option(optax.identity(), 0))
    print(f"{mesh.size} x {mesh.devices.flat[0].device_kind}, {dtype} weights.", end=" ")
    print(f"AdamW alone moves {alone.traffic:.1f} bytes a weight.\n")
    rows, faults = [], []
    for name, option in options(mesh).items():
        if names and name not in names:
            continue
        counts = count(mesh, dtype, option)
        found = {
            "traffic": (counts.traffic - alone.traffic, option.traffic),
            "traffic when skipped": (counts.skipped - alone.skipped, 0 if option.skips else None),
            "scratch": (counts.scratch, option.scratch),
            "collectives": (counts.collectives, option.collectives),
        }
        bounded = {what: (round(n, 2), bound) for what, (n, bound) in found.items()}
        rows.append([name, *("" if b is None else f"{n + 0:g}" for n, b in bounded.values())])
        faults += [
            f"{name}, {dtype} on {mesh.size}: {what} is {n}, past {bound}"
            for what, (n, bound) in bounded.items()
            if bound is not None and n > bound
        ]
    print_table(("Option", "More traffic", "On a skipped step", "Scratch", "Collectives"), rows)
    return faults


def offloading(mesh: Mesh) -> list[str]:
    """Scratch must not grow with the largest leaf, and no shape may fail to compile."""
    option, sizes = options(mesh)["offload"], []
    for shape in (ROWS, COLUMNS), (8 * ROWS, COLUMNS), (2 * ROWS, 4 * COLUMNS):
        sizes.append(count(mesh, "float32", option, [shape]).scratch * math.prod(shape) / 2**20)
        print(f"Offloading a leaf of {shape} a chip takes {sizes[-1]:.1f} MiB of scratch.")
    awkward = [
        (50257, 768),
        (768, 50257),
        (4112, 4096),
        (4096, 16, 64),
        (3, 3, 1024, 1024),
        (2**23,),
    ]
    counts = count(mesh, "float32", option, awkward)
    print(f"Leaves of awkward shapes take {counts.scratch:.2f} bytes a weight.\n")
    faults = ["offload: scratch grows with the leaf"] if max(sizes) > sizes[0] + 1 else []
    return faults + ["offload: an awkward shape adds a collective"] * bool(counts.collectives)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=["tpu", "gpu"])
    parser.add_argument("--only", nargs="+", default=[], metavar="OPTION")
    arguments = parser.parse_args()
    meshes = [absent.mesh_of(arguments.platform, chips) for chips in (1, 4)]
    if unknown := set(arguments.only) - set(options(meshes[0])):
        parser.error(f"{sorted(unknown)} are not among {list(options(meshes[0]))}")
    print(f"JAX {jax.__version__}\n")
    faults = []
    for mesh, dtype in itertools.product(meshes, ("float32", "bfloat16")):
        faults += table(mesh, dtype, arguments.only)
    for mesh in [] if arguments.only else meshes:
        faults += offloading(mesh)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
