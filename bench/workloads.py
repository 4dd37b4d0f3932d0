"""The benchmark workloads, each written once for JAX and once for PyTorch.

Every workload is valid on standard-normal floats and uniformly random integers,
so a bare HLO file is enough to run it. `big` is the timed size; `small` is an
awkward size that a CPU checks in moments.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

try:
    import torch
    import torch.nn.functional as F
    from torch import Tensor
except ImportError:  # only peers.py needs the PyTorch halves
    pass

f32, bf16 = jnp.float32, jnp.bfloat16

Argument = tuple[str, tuple[int, ...]]  # dtype name, shape
T = TypeVar("T", "Array", "Tensor")


@dataclass
class Workload:
    group: str
    args: Callable[..., list[Argument]]  # from the sizes
    big: tuple[int, ...]
    small: tuple[int, ...]
    jax: Callable[..., object]
    torch: Callable[..., object] | None
    flops: Callable[..., int] = lambda *sizes: 0  # tensor-core work that no schedule avoids
    moved: Callable[..., int] | None = None  # least bytes moved, where not inputs + outputs


def B(*shape: int) -> Argument:
    return ("bfloat16", shape)


def S(*shape: int) -> Argument:
    return ("float32", shape)


def I32(*shape: int) -> Argument:
    return ("int32", shape)


def j_rms(x: Array, w: Array) -> Array:
    x = x.astype(f32)
    return (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w).astype(bf16)


def t_rms(x: Tensor, w: Tensor) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w).bfloat16()


def j_ln(x: Array, w: Array, b: Array) -> Array:
    x = x.astype(f32)
    d = x - x.mean(-1, keepdims=True)
    return (d * jax.lax.rsqrt((d * d).mean(-1, keepdims=True) + 1e-5) * w + b).astype(bf16)


def t_ln(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w, b)


def j_softmax(x: Array) -> Array:
    return jax.nn.softmax(x.astype(f32), -1).astype(x.dtype)


def j_ln_bwd(x: Array, w: Array, b: Array, dy: Array) -> tuple[Array, Array, Array]:
    dx, dw, db = jax.vjp(j_ln, x, w, b)[1](dy)
    return dx, dw, db


def t_ln_bwd(x: Tensor, w: Tensor, b: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, dy = x.float(), dy.float()
    d = x - x.mean(-1, keepdim=True)
    r = torch.rsqrt((d * d).mean(-1, keepdim=True) + 1e-5)
    h, g = d * r, dy * w
    dx = r * (g - g.mean(-1, keepdim=True) - h * (g * h).mean(-1, keepdim=True))
    return dx.bfloat16(), (dy * h).sum(0).bfloat16(), dy.sum(0).bfloat16()


def j_xent(x: Array, y: Array) -> tuple[Array, Array]:
    x = x.astype(f32)
    hot = jax.nn.one_hot(y % x.shape[1], x.shape[1], dtype=f32)
    logp = jax.nn.log_softmax(x)
    return -(logp * hot).sum(-1), (jnp.exp(logp) - hot).astype(bf16)


def t_xent(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    hot = (torch.arange(x.shape[1], device=x.device) == (y % x.shape[1])[:, None]).float()
    logp = F.log_softmax(x.float(), -1)
    return -(logp * hot).sum(-1), (logp.exp() - hot).bfloat16()


def adamw(np: ModuleType) -> Callable[[T, T, T, T], tuple[T, T, T]]:
    def step(p: T, g: T, m: T, v: T) -> tuple[T, T, T]:
        m, v = 0.9 * m + 0.1 * g, 0.999 * np.abs(v) + 0.001 * g * g
        return p - 1e-3 * (m / (np.sqrt(v) + 1e-8) + 0.01 * p), m, v

    return step


def j_rope(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x.astype(f32), 2, -1)
    c, s = cos[:, None], sin[:, None]
    return jnp.concatenate([a * c - b * s, b * c + a * s], -1).astype(bf16).transpose(0, 2, 1, 3)


def t_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    c, s = cos[:, None], sin[:, None]
    return torch.cat([a * c - b * s, b * c + a * s], -1).bfloat16().transpose(1, 2).contiguous()


def j_quant(x: Array) -> tuple[Array, Array]:
    x = x.astype(f32)
    scale = jnp.abs(x).max(-1, keepdims=True) / 448
    return jnp.clip(x / scale, -448, 448).astype(jnp.float8_e4m3fn), scale


def t_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def j_groupnorm(x: Array, w: Array) -> Array:
    g = x.astype(f32).reshape(x.shape[0], -1, 32, x.shape[-1] // 32)
    d = g - g.mean((1, 3), keepdims=True)
    y = (d * jax.lax.rsqrt((d * d).mean((1, 3), keepdims=True) + 1e-5)).reshape(x.shape)
    return jax.nn.silu(y * w).astype(bf16)


def t_groupnorm(x: Tensor, w: Tensor) -> Tensor:
    g = x.float().reshape(x.shape[0], -1, 32, x.shape[-1] // 32)
    var, mean = torch.var_mean(g, (1, 3), correction=0, keepdim=True)
    return F.silu(((g - mean) * torch.rsqrt(var + 1e-5)).reshape(x.shape) * w).bfloat16()


def j_attention(q: Array, k: Array, v: Array) -> Array:
    s = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=f32) * q.shape[-1] ** -0.5
    s = jnp.where(jnp.tril(jnp.ones(s.shape[-2:], bool)), s, -1e30)
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(s).astype(bf16), v)


def t_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def mm(x: T, w: T) -> T:
    return (x @ w) * w.shape[0] ** -0.5


def j_gpt(x: Array, g: Array, b: Array, wqkv: Array, wo: Array, w1: Array, w2: Array) -> Array:
    n, t, d = x.shape
    q, k, v = mm(j_ln(x, g, b), wqkv).reshape(n, t, 3, -1, 64).transpose(2, 0, 3, 1, 4)
    x = x + mm(j_attention(q, k, v).transpose(0, 2, 1, 3).reshape(n, t, d), wo)
    return x + mm(jax.nn.gelu(mm(j_ln(x, g, b), w1)), w2)


def t_gpt(x: Tensor, g: Tensor, b: Tensor, wqkv: Tensor, wo: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    n, t, d = x.shape
    q, k, v = mm(t_ln(x, g, b), wqkv).reshape(n, t, 3, -1, 64).permute(2, 0, 3, 1, 4)
    x = x + mm(t_attention(q, k, v).transpose(1, 2).reshape(n, t, d), wo)
    return x + mm(F.gelu(mm(t_ln(x, g, b), w1), approximate="tanh"), w2)


def j_stack(x: Array, g: Array, w1: Array, w2: Array) -> Array:
    def layer(x: Array, p: tuple[Array, Array, Array]) -> tuple[Array, None]:
        return x + mm(jax.nn.silu(mm(j_rms(x, p[0]), p[1])), p[2]), None

    return jax.lax.scan(layer, x, (g, w1, w2))[0]


def t_stack(x: Tensor, g: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    for i in range(len(g)):
        x = x + mm(F.silu(mm(t_rms(x, g[i]), w1[i])), w2[i])
    return x


def j_decode(x: Array, g: Array, wq: Array, wo: Array, k: Array, v: Array, pos: Array) -> Array:
    n, h, t, d = k.shape
    q = mm(j_rms(x, g), wq).reshape(n, h, -1, d)
    s = jnp.einsum("bhgd,bhtd->bhgt", q, k, preferred_element_type=f32) * d**-0.5
    s = jnp.where(jnp.arange(t) <= t - 1 - pos % 16, s, -1e30)
    return x + mm(jnp.einsum("bhgt,bhtd->bhgd", jax.nn.softmax(s).astype(bf16), v).reshape(n, -1), wo)


def t_decode(x: Tensor, g: Tensor, wq: Tensor, wo: Tensor, k: Tensor, v: Tensor, pos: Tensor) -> Tensor:
    n, h, t, d = k.shape
    q = mm(t_rms(x, g), wq).reshape(n, h, -1, d)
    mask = (torch.arange(t, device=x.device) <= t - 1 - pos % 16)[None]
    return x + mm(F.scaled_dot_product_attention(q, k, v, mask).reshape(n, -1), wo)


def j_train(x: Array, y: Array, w1: Array, w2: Array) -> tuple[Array, Array, Array]:
    def loss(w: tuple[Array, Array]) -> Array:
        return jnp.mean((mm(jax.nn.relu(mm(x, w[0])), w[1]) - y).astype(f32) ** 2)

    value, (g1, g2) = jax.value_and_grad(loss)((w1, w2))
    return value, g1, g2


def t_train(x: Tensor, y: Tensor, w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h = F.relu(mm(x, w1))
    e = (mm(h, w2) - y).float()
    d = (e * (2 / e.numel())).bfloat16() * w2.shape[0] ** -0.5
    return (e * e).mean(), x.T @ ((d @ w2.T) * (h > 0) * w1.shape[0] ** -0.5), h.T @ d


# One workload reads best as one or two lines.
# fmt: off
WORKLOADS = {
    "bias_gelu": Workload("memory", lambda r, c: [B(r, c), B(c)], (16384, 4096), (37, 200),
        lambda x, b: jax.nn.gelu((x + b).astype(f32)).astype(bf16),
        lambda x, b: F.gelu(x + b, approximate="tanh")),
    "swiglu": Workload("memory", lambda r, c: [B(r, 2 * c)], (4096, 14336), (19, 88),
        lambda x: jax.nn.silu(x[:, :x.shape[1] // 2]) * x[:, x.shape[1] // 2:],
        lambda x: F.silu(x[:, :x.shape[1] // 2]) * x[:, x.shape[1] // 2:]),
    "adamw": Workload("memory", lambda r, c: [S(r, c)] * 4, (4096, 4096), (33, 65),
        adamw(jnp), lambda *a: adamw(torch)(*a)),
    "softmax": Workload("memory", lambda r, c: [B(r, c)], (16384, 4096), (24, 256),
        j_softmax, lambda x: x.softmax(-1)),
    "softmax_odd": Workload("memory", lambda r, c: [S(r, c)], (32771, 1031), (13, 131),
        j_softmax, lambda x: x.softmax(-1)),
    "softmax_vocab": Workload("memory", lambda r, c: [B(r, c)], (1024, 128256), (2, 20011),
        j_softmax, lambda x: x.softmax(-1)),
    "add_rmsnorm": Workload("memory", lambda r, c: [B(r, c), B(r, c), B(c)], (8192, 5120), (21, 160),
        lambda x, r, w: (j_rms(x + r, w), x + r), lambda x, r, w: (t_rms(x + r, w), x + r)),
    "layernorm": Workload("memory", lambda r, c: [B(r, c), B(c), B(c)], (65536, 768), (45, 96), j_ln, t_ln),
    "layernorm_bwd": Workload("memory", lambda r, c: [B(r, c), B(c), B(c), B(r, c)], (16384, 4096), (70, 96),
        j_ln_bwd, t_ln_bwd),
    "cross_entropy": Workload("memory", lambda r, c: [B(r, c), I32(r)], (4096, 50257), (7, 1003), j_xent, t_xent),
    "rope": Workload("memory", lambda b, t, h, d: [B(b, t, h, d), S(t, d // 2), S(t, d // 2)],
        (8, 2048, 32, 128), (2, 11, 3, 32), j_rope, t_rope),
    "transpose_add": Workload("memory", lambda r, c: [B(r, c), B(c, r)], (8192, 6000), (70, 45),
        lambda x, y: x.T + y, lambda x, y: (x.T + y).contiguous()),
    "column_sum": Workload("memory", lambda r, c: [B(r, c)], (131072, 1024), (300, 40),
        lambda x: x.astype(f32).sum(0), lambda x: x.float().sum(0)),
    "global_norm": Workload("memory", lambda r, c: [S(r, c)], (8192, 8192), (129, 77),
        lambda x: jnp.sqrt((x * x).sum()), lambda x: (x * x).sum().sqrt()),
    "argmax": Workload("memory", lambda r, c: [S(r, c)], (256, 151936), (5, 3001),
        lambda x: x.argmax(-1), lambda x: x.argmax(-1)),
    "quantize_fp8": Workload("memory", lambda r, c: [B(r, c)], (16384, 7168), (17, 224), j_quant, t_quant),
    "groupnorm_silu": Workload("memory", lambda n, s, c: [B(n, s, s, c), B(c)], (32, 64, 320), (2, 5, 96),
        j_groupnorm, t_groupnorm),
    "embedding": Workload("memory", lambda v, d, n: [B(v, d), I32(n)], (128256, 4096, 16384), (101, 48, 29),
        lambda t, i: t[i % t.shape[0]] * 2, lambda t, i: t[i % t.shape[0]] * 2,
        moved=lambda v, d, n: 4 * n * d),
    "scatter_add": Workload("memory", lambda n, d: [S(n, d), I32(n)], (65536, 768), (90, 24),
        lambda u, i: jnp.zeros((len(u) // 2, u.shape[1]), f32).at[i % (len(u) // 2)].add(u),
        lambda u, i: u.new_zeros(len(u) // 2, u.shape[1]).index_add(0, i % (len(u) // 2), u)),

    "gemm": Workload("matmul", lambda m, k, n: [B(m, k), B(k, n)], (4096, 4096, 4096), (70, 96, 50),
        lambda a, b: a @ b, lambda a, b: a @ b, lambda m, k, n: 2 * m * k * n),
    "gemm_bias_gelu": Workload("matmul", lambda m, k, n: [B(m, k), B(k, n), B(n)], (16384, 1024, 4096), (40, 64, 72),
        lambda a, b, c: jax.nn.gelu(mm(a, b) + c), lambda a, b, c: F.gelu(mm(a, b) + c, approximate="tanh"),
        lambda m, k, n: 2 * m * k * n),
    "gated_mlp": Workload("matmul", lambda m, k, n: [B(m, k), B(k, n), B(k, n)], (4096, 2048, 5632), (33, 64, 80),
        lambda x, g, u: jax.nn.silu(mm(x, g)) * mm(x, u), lambda x, g, u: F.silu(mm(x, g)) * mm(x, u),
        lambda m, k, n: 4 * m * k * n),
    "int8_weight_gemm": Workload("matmul", lambda m, k, n: [B(m, k), ("int8", (k, n)), B(n)],
        (16, 8192, 28672), (5, 128, 72),
        lambda x, w, s: (x @ w.astype(bf16)) * s, lambda x, w, s: (x @ w.bfloat16()) * s,
        lambda m, k, n: 2 * m * k * n),
    "attention": Workload("matmul", lambda b, h, t, d: [B(b, h, t, d)] * 3, (4, 16, 2048, 128), (1, 2, 48, 32),
        j_attention, t_attention, lambda b, h, t, d: 2 * b * h * t * t * d),

    "gpt_block": Workload("model",
        lambda n, t, d: [B(n, t, d), B(d), B(d), B(d, 3 * d), B(d, d), B(d, 4 * d), B(4 * d, d)],
        (16, 1024, 768), (2, 12, 128), j_gpt, t_gpt, lambda n, t, d: n * t * d * (24 * d + 2 * t)),
    "scanned_layers": Workload("model",
        lambda layers, n, d: [B(n, d), B(layers, d), B(layers, d, 4 * d), B(layers, 4 * d, d)],
        (12, 64, 2048), (3, 6, 32), j_stack, t_stack, lambda layers, n, d: 16 * layers * n * d * d),
    "decode_attention": Workload("model",
        lambda n, h, t, d: [B(n, 4 * h * d), B(4 * h * d), B(4 * h * d, 4 * h * d), B(4 * h * d, 4 * h * d),
                            B(n, h, t, d), B(n, h, t, d), I32()],
        (16, 8, 4096, 128), (2, 2, 40, 16), j_decode, t_decode),
    "mlp_train_step": Workload("model", lambda n, d: [B(n, d), B(n, d), B(d, 4 * d), B(4 * d, d)],
        (8192, 1024), (24, 32), j_train, t_train, lambda n, d: 40 * n * d * d),
}
# fmt: on


def product(size: int, multiply: Callable[..., object]) -> Workload:
    return Workload("products", lambda n: [B(n, n)] * 2, (size,), (72,), multiply, multiply, lambda n: 2 * n**3)


# Plain products beside the 28: a larger one, and the other three operand orders.
PRODUCTS = {
    "gemm_8192": product(8192, lambda a, b: a @ b),
    "gemm_nt": product(4096, lambda a, b: a @ b.T),
    "gemm_tn": product(4096, lambda a, b: a.T @ b),
    "gemm_tt": product(4096, lambda a, b: a.T @ b.T),
}
