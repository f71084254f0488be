"""An optimizer step and a whole train step, with and without an average."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import ema_jax
from benchmarks import trees
from benchmarks.timing import Contender, compiled


def optimizer_steps(shapes: trees.Shapes, averages: dict[str, list[Any]]) -> dict[str, Contender]:
    """AdamW on given gradients, followed by each list of averages."""
    return _steps(trees.filled(shapes), averages, lambda _, grads: grads, trees.filled(shapes, 1))


class Transformer(nn.Module):
    layers: int
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        norm, dense = (
            functools.partial(each, dtype=self.dtype) for each in (nn.LayerNorm, nn.Dense)
        )
        x = nn.Embed(256, self.width, dtype=self.dtype)(tokens)
        for _ in range(self.layers):
            attend = nn.MultiHeadAttention(max(self.width // 128, 4), dtype=self.dtype)
            x += attend(norm()(x), mask=nn.make_causal_mask(tokens))
            x += dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return dense(256)(x).astype(jnp.float32)


def train_steps(model: Transformer, batch: tuple[int, int]) -> dict[str, Contender]:
    """Forward, backward and AdamW, on `batch` sequences of tokens."""
    tokens = jax.random.randint(jax.random.key(0), (batch[0], batch[1] + 1), 0, 256)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    params = jax.jit(model.init)(jax.random.key(1), tokens[:1])
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"A transformer of {weights / 1e6:.2f}M weights, on {batch[0] * batch[1]:,} tokens")
    return _steps(params, {"without": [], "with": [ema_jax.ema()]}, jax.grad(loss), tokens)


def _steps(
    params: Any, averages: dict[str, list[Any]], gradient: Callable[[Any, Any], Any], data: Any
) -> dict[str, Contender]:
    adamw = optax.adamw(1e-3)
    shared = [jax.tree.map(jnp.copy, params), adamw.init(params)]

    def contender(extra: list[Any]) -> Contender:
        tx, own = optax.chain(adamw, *extra), [each.init(params) for each in extra]

        def step(carry: Any, data: Any) -> Any:
            params, *states = carry
            updates, states = tx.update(gradient(params, data), tuple(states), params)
            return [optax.apply_updates(params, updates), *states]

        holder = [shared + own]
        inner = compiled(step, holder, data)

        def run() -> None:  # All contenders share the buffers of the weights and the moments.
            holder[0][:2] = shared
            inner.run()
            shared[:] = holder[0][:2]

        return Contender(run, inner.peak_bytes, inner.compile_seconds)

    return {name: contender(extra) for name, extra in averages.items()}
