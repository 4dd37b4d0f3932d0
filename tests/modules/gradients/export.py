"""Writes the modules of this folder: attention with its gradients, as JAX's autodiff spells them."""

from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

F32, BF16 = jnp.float32, jnp.bfloat16
HEADS, LENGTH, WIDTH = 1, 260, 16


def scores(q: Array, k: Array) -> Array:
    return jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=F32) * WIDTH**-0.5


def weighed(weights: Array, v: Array) -> Array:
    return jnp.einsum("hqk,hkd->hqd", weights.astype(v.dtype), v)


def age() -> Array:
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def causal(q: Array, k: Array, v: Array) -> Array:
    return weighed(jax.nn.softmax(jnp.where(age() >= 0, scores(q, k), -1e30)), v)


def capped_window(q: Array, k: Array, v: Array) -> Array:
    slopes = 0.01 * jnp.arange(1, HEADS + 1, dtype=F32)[:, None, None]
    capped = 3 * jnp.tanh(scores(q, k) / 3) - slopes * age()
    return weighed(jax.nn.softmax(jnp.where((age() >= 0) & (age() < 40), capped, -jnp.inf)), v)


def packed(q: Array, k: Array, v: Array, marks: Array) -> Array:
    ids = marks.astype(jnp.int32)
    return weighed(jax.nn.softmax(jnp.where((ids[:, None] == ids) & (age() >= 0), scores(q, k), -1e30)), v)


def by_hand(q: Array, k: Array, v: Array) -> Array:
    s = scores(q, k)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return weighed(e / e.sum(-1, keepdims=True), v)


def biased(q: Array, k: Array, v: Array, shared: Array, own: Array) -> Array:
    return weighed(jax.nn.softmax(scores(q, k) + shared + own), v)


def dropped(q: Array, k: Array, v: Array, noise: Array) -> Array:
    return weighed(jnp.where(noise > 0, jax.nn.softmax(scores(q, k)) / 0.5, 0), v)


def grouped(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def flax_dropout(q: Array, k: Array, v: Array) -> Array:
    mask = nn.make_causal_mask(q[..., 0, 0])
    return nn.dot_product_attention(q, k, v, mask=mask, dropout_rate=0.1, dropout_rng=jax.random.key(0))


def scanned(x: Array, gains: Array) -> Array:
    def layer(x: Array, gain: Array) -> tuple[Array, None]:
        return grouped(x * gain, x, x), None

    return lax.scan(jax.checkpoint(layer, prevent_cse=False), x, gains)[0]


def export(
    name: str, function: Callable[..., Array], *shapes: tuple[int, ...], ty: jax.typing.DTypeLike = BF16
) -> None:
    def with_gradients(*arguments: Array) -> tuple[Array, ...]:
        result, pull_back = jax.vjp(function, *arguments[:-1])
        return result, *pull_back(arguments[-1])

    arguments = [jax.ShapeDtypeStruct(shape, ty) for shape in shapes]
    traced = jax.jit(with_gradients).trace(*arguments, jax.eval_shape(function, *arguments))
    Path(__file__).with_name(f"{name}.hlo").write_text(traced.lower(lowering_platforms=("cuda",)).as_text("hlo"))


if __name__ == "__main__":
    plain, square = [(HEADS, LENGTH, WIDTH)] * 3, (HEADS, LENGTH, LENGTH)
    export("causal", causal, *plain)
    export("causal_f32", causal, *plain, ty=F32)
    export("checkpointed", jax.checkpoint(causal), *plain)
    export("capped_window", capped_window, *plain)
    export("packed", packed, *plain, (LENGTH,))
    export("by_hand", by_hand, *plain)
    export("biased", biased, *[(2, 72, WIDTH)] * 3, (72, 72), (2, 72, 72))
    export("dropped", dropped, *plain, square)
    export("grouped", grouped, (1, LENGTH, 2, WIDTH), *[(1, LENGTH, 1, WIDTH)] * 2)
    export("cross", jax.nn.dot_product_attention, (2, 50, 2, 80), *[(2, 77, 2, 80)] * 2)
    export("flax_dropout", flax_dropout, *[(1, LENGTH, HEADS, WIDTH)] * 3)
    export("scanned", scanned, (1, LENGTH, HEADS, WIDTH), (2, WIDTH))
