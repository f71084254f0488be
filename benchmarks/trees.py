"""The shapes of the weights that are timed. `scale` multiplies the number of weights."""

import math

import jax
import numpy as np

Shapes = dict[str, tuple[int, ...]]


def transformer(scale: int = 1, layers: int = 8, width: int = 512) -> Shapes:
    d = round(width * math.sqrt(scale) / 16) * 16
    block = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    block |= {f"{name}_bias": shape[1:] for name, shape in block.items()}
    block |= {f"norm{n}_{part}": (d,) for n in (1, 2) for part in ("scale", "bias")}
    shapes = {f"{name}_{n}": shape for n in range(layers) for name, shape in block.items()}
    return shapes | {"embedding": (d, d)}


def resnet50(scale: int = 1) -> Shapes:
    width = round(64 * math.sqrt(scale))
    kernels, channels = [(7, 7, 3, width)], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        w = width * 2**stage
        kernels.append((1, 1, channels, 4 * w))
        for _ in range(blocks):
            kernels += [(1, 1, channels, w), (3, 3, w, w), (1, 1, w, 4 * w)]
            channels = 4 * w
    shapes: Shapes = {"head": (channels, 1000), "head_bias": (1000,)}
    for n, kernel in enumerate(kernels):
        shapes |= {f"conv_{n}": kernel, f"scale_{n}": kernel[-1:], f"bias_{n}": kernel[-1:]}
    return shapes


def tiny_leaves(scale: int = 1) -> Shapes:
    return {f"leaf_{n}": (64 * scale,) for n in range(1000)}


def size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def filled(shapes: Shapes, seed: int = 0) -> dict[str, jax.Array]:
    rng = np.random.default_rng(seed)
    return {name: jax.numpy.array(rng.random(shape, np.float32)) for name, shape in shapes.items()}
