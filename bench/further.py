#!/usr/bin/env python3
"""Ten parts of real models, in JAX alone, with shapes that no workload has.

They were written after the compiler was tuned on `workloads.py`, to see whether its speed carries over.
Running this file writes their HLO to `hlo/further`, or that of their small sizes to the folder that is given.
"""

from __future__ import annotations

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from workloads import I32, B, S, Workload, bf16, f32, j_ln, j_rms, mm


def attend(q: Array, k: Array, v: Array, bias: Array) -> Array:
    """The arrays are batch, position, head, feature."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=f32) * q.shape[-1] ** -0.5
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores + bias).astype(bf16), v)
    return mixed.reshape(*q.shape[:2], -1)


def heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, size)


def rotate(x: Array) -> Array:
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1], dtype=f32)[:, None, None] * 5e5 ** (-jnp.arange(half, dtype=f32) / half)
    a, b = jnp.split(x.astype(f32), 2, -1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(bf16)


def llama_layer(x: Array, g: Array, wq: Array, wkv: Array, wo: Array, gate: Array, up: Array, down: Array) -> Array:
    """Llama 3.2 3B on a prompt: rotary positions, three query heads to each key, and a gated MLP."""
    h = j_rms(x, g[0])
    q, k, v = (heads(mm(h, w), 128) for w in (wq, wkv[0], wkv[1]))
    k, v = (jnp.repeat(it, 3, 2) for it in (rotate(k), v))
    causal = jnp.where(jnp.tri(x.shape[1], dtype=bool), 0.0, -1e30)
    x = x + mm(attend(rotate(q), k, v, causal), wo)
    h = j_rms(x, g[1])
    return x + mm(jax.nn.silu(mm(h, gate)) * mm(h, up), down)


def gemma_attention(q: Array, k: Array, v: Array) -> Array:
    """Gemma 2 27B's local attention: scores capped by tanh, in a sliding window."""
    t = q.shape[1]
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k, preferred_element_type=f32) * 144**-0.5
    back = jnp.arange(t)[:, None] - jnp.arange(t)
    scores = jnp.where((back >= 0) & (back < 2 * t // 3), 50 * jnp.tanh(scores / 50), -2.38e38)
    return jnp.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores).astype(bf16), v)


def bert_layer(x: Array, lengths: Array, w: Array, b: Array, w1: Array, b1: Array, w2: Array, norm: Array) -> Array:
    """BERT large on a padded batch: biases everywhere, the exact GELU, and norms after the residuals."""
    t = x.shape[1]
    padding = jnp.where(jnp.arange(t) < t - lengths[:, None] % (t // 2), 0.0, -1e9)[:, None, None]
    q, k, v = (heads(mm(x, w[i]) + b[i], 64) for i in range(3))
    x = j_ln(x + mm(attend(q, k, v, padding), w[3]) + b[3], norm[0], norm[1])
    return j_ln(x + mm(jax.nn.gelu(mm(x, w1) + b1, approximate=False), w2) + b[4], norm[2], norm[3])


def swin_block(x: Array, norm: Array, wqkv: Array, table: Array, wo: Array, w1: Array, w2: Array) -> Array:
    """Swin-B's second stage: attention in shifted windows of 7 by 7, with a bias by relative position."""
    n, side, _, c = x.shape
    count = side // 7
    h = jnp.roll(j_ln(x, norm[0], norm[1]), (-3, -3), (1, 2))
    h = h.reshape(n, count, 7, count, 7, c).swapaxes(2, 3).reshape(-1, 49, c)
    q, k, v = jnp.split(heads(mm(h, wqkv), 32), 3, 2)
    row, column = jnp.arange(49) // 7, jnp.arange(49) % 7
    bias = table[(row[:, None] - row + 6) * 13 + column[:, None] - column + 6].transpose(2, 0, 1)
    h = mm(attend(q, k, v, bias), wo).reshape(n, count, count, 7, 7, c).swapaxes(2, 3).reshape(x.shape)
    x = x + jnp.roll(h, (3, 3), (1, 2))
    return x + mm(jax.nn.gelu(mm(j_ln(x, norm[2], norm[3]), w1)), w2)


def t5_decode(x: Array, g: Array, w: Array, k: Array, v: Array, gate: Array, up: Array, down: Array) -> Array:
    """T5 1.1 XL on one new token: attention to the encoder's output, then a gated MLP."""
    x = x + mm(attend(heads(mm(j_rms(x, g[0]), w[0]), 64), k, v, jnp.zeros(())), w[1])
    h = j_rms(x, g[1])
    return x + mm(jax.nn.gelu(mm(h, gate)) * mm(h, up), down)


def qwen_loss(x: Array, g: Array, table: Array, labels: Array) -> tuple[Array, Array]:
    """Qwen2.5 0.5B's tied output layer and its loss, with a z-loss, and the gradient for the last layer."""

    def loss(x: Array) -> Array:
        logits = mm(j_rms(x, g), table.T).astype(f32)
        z = jax.nn.logsumexp(logits, -1)
        right = jnp.take_along_axis(logits, labels[:, None] % len(table), -1)[:, 0]
        return (z - right + 1e-4 * z * z).mean()

    value, gradient = jax.value_and_grad(loss)(x)
    return value, gradient


def mamba_mixer(x: Array, z: Array, taps: Array, bias: Array, skip: Array, g: Array) -> Array:
    """Mamba-2 2.7B around its scan: a short causal convolution, the skip term, and a gated norm."""
    padded = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0))).astype(f32)
    u = jax.nn.silu(sum(padded[:, i : i + x.shape[1]] * taps[i] for i in range(len(taps))) + bias)
    return j_rms((heads(u, 64) * skip[:, None]).reshape(x.shape) * jax.nn.silu(z.astype(f32)), g)


def convnext_block(x: Array, kernel: Array, p: Array, w1: Array, w2: Array) -> Array:
    """ConvNeXt-B's third stage: a depthwise 7 by 7 convolution, a norm, an MLP, and a scaled residual."""
    h = jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=x.shape[-1]
    )
    return x + p[3] * mm(jax.nn.gelu(mm(j_ln(h + p[0], p[1], p[2]), w1)), w2)


def dlrm(dense: Array, tables: Array, ids: Array, bottom: Array, w1: Array, w2: Array) -> Array:
    """DLRM: bags of embeddings, their pairwise products, and the top MLP."""
    bags = tables[jnp.arange(len(tables))[:, None], ids % tables.shape[1]].astype(f32).mean(2).astype(bf16)
    own = jax.nn.relu(mm(dense, bottom))
    features = jnp.concatenate([own[:, None], bags], 1)
    rows, columns = jnp.tril_indices(features.shape[1], -1)
    pairs = jnp.einsum("bfd,bgd->bfg", features, features)[:, rows, columns] * features.shape[-1] ** -0.5
    return jax.nn.sigmoid(mm(jax.nn.relu(mm(jnp.concatenate([own, pairs], 1), w1)), w2))


def adafactor(p: Array, g: Array, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    """Adafactor's step for a matrix of PaLM 8B: factored second moments, and clipping by the update's RMS."""
    square = g * g + 1e-30
    rows, columns = 0.8 * jnp.abs(rows) + 0.2 * square.mean(1), 0.8 * jnp.abs(columns) + 0.2 * square.mean(0)
    update = g * jax.lax.rsqrt(rows / rows.mean())[:, None] * jax.lax.rsqrt(columns)
    update /= jnp.maximum(1, jnp.sqrt((update * update).mean()))
    return p - 1e-2 * jnp.maximum(1e-3, jnp.sqrt((p * p).mean())) * update, rows, columns


# fmt: off
FURTHER = {
    "llama_layer": Workload("further",
        lambda n, t, d, f: [B(n, t, d), B(2, d), B(d, d), B(2, d, d // 3), B(d, d), B(d, f), B(d, f), B(f, d)],
        (2, 1536, 3072, 8192), (1, 20, 384, 72), llama_layer, None,
        lambda n, t, d, f: 2 * n * t * d * (8 * d // 3 + 3 * f + t)),
    "gemma_attention": Workload("further", lambda t, h, d: [B(1, t, h, 2, d), B(1, t, h, d), B(1, t, h, d)],
        (3072, 16, 128), (75, 2, 32), gemma_attention, None,
        lambda t, h, d: 32 * h * d * t * t // 9),
    "bert_layer": Workload("further",
        lambda n, t, d: [B(n, t, d), I32(n), B(4, d, d), B(5, d), B(d, 4 * d), B(4 * d), B(4 * d, d), B(4, d)],
        (24, 384, 1024), (2, 22, 128), bert_layer, None,
        lambda n, t, d: n * t * d * (24 * d + 4 * t)),
    "swin_block": Workload("further",
        lambda n, s, c: [B(n, s, s, c), B(4, c), B(c, 3 * c), S(169, c // 32), B(c, c), B(c, 4 * c), B(4 * c, c)],
        (96, 28, 256), (1, 14, 64), swin_block, None,
        lambda n, s, c: n * s * s * c * (24 * c + 196)),
    "t5_decode": Workload("further",
        lambda n, t, d, f: [B(n, 1, d), B(2, d), B(2, d, d), *[B(n, t, d // 64, 64)] * 2, B(d, f), B(d, f), B(f, d)],
        (48, 600, 2048, 5120), (3, 21, 128, 72), t5_decode, None),
    "qwen_loss": Workload("further", lambda n, d, v: [B(n, d), B(d), B(v, d), I32(n)],
        (1280, 896, 151936), (12, 56, 1187), qwen_loss, None,
        lambda n, d, v: 4 * n * d * v),
    "mamba_mixer": Workload("further", lambda n, t, d: [B(n, t, d), B(n, t, d), S(4, d), S(d), S(d // 64), B(d)],
        (6, 2000, 5120), (2, 13, 192), mamba_mixer, None),
    "convnext_block": Workload("further",
        lambda n, s, c: [B(n, s, s, c), B(7, 7, 1, c), B(4, c), B(c, 4 * c), B(4 * c, c)],
        (128, 14, 512), (2, 9, 40), convnext_block, None,
        lambda n, s, c: 16 * n * s * s * c * c),
    "dlrm": Workload("further",
        lambda n, f, v, d: [B(n, 256), B(f, v, d), I32(n, f, 12), B(256, d), B(d + f * (f + 1) // 2, 1024), B(1024, 1)],
        (6144, 26, 40000, 128), (9, 5, 50, 16), dlrm, None),
    "adafactor": Workload("further", lambda r, c: [S(r, c), S(r, c), S(r), S(c)],
        (4096, 16384), (45, 130), adafactor, None),
}
# fmt: on


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "hlo" / "further"
    folder.mkdir(exist_ok=True)
    for name, w in FURTHER.items():
        arguments = [jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in w.args(*w.small if sys.argv[1:] else w.big)]
        (folder / f"{name}.hlo").write_text(jax.jit(w.jax).lower(*arguments).as_text("hlo"))


if __name__ == "__main__":
    main()
