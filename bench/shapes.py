#!/usr/bin/env python3
"""Times operators at several shapes through `jax.jit`, beside XLA and PyTorch's library kernels, in one process.

    JAX_PLATFORMS=hlofuse,cuda,cpu python bench/shapes.py [PATTERN ...]

A case is called NAME or NAME:SIZES, and a pattern such as `conv*` picks some. Each prints one JSON line. Times are
`device_us` of peers.py, or wall time for loops. `wrong` says how the results differ from XLA's, if they do.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from typing import Any

os.environ["HLOFUSE_FLAGS"] = os.environ.get("HLOFUSE_FLAGS", "").replace("--no-cache", "") + " --no-cache"

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array, lax
from torch import Tensor

import hlofuse
from operators import OPERATORS, j_grad
from peers import device_time, random_input
from workloads import I32, B, S, Workload, bf16, f32

PLATFORMS = {"hlofuse": "hlofuse", "xla": "cuda"}
LOOPS = ["rnn_scan", "relax_while"]
# The norm of the error over that of the result. TF32 products set that of f32.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 2e-3}
# One element may be off by this many tolerances of its own size plus the root mean square.
ELEMENT_SLACK = 8


def attention_with(change: Callable[[Array, Array], Array], drops: bool = False) -> Workload:
    """`attention_train`, with `change` given the scores and how far back each key is."""

    def attention(q: Array, k: Array, v: Array) -> Array:
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=f32) * q.shape[-1] ** -0.5
        back = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2])
        weights = jax.nn.softmax(jnp.where(back >= 0, change(scores, back), -1e30))
        if drops:
            weights = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape), weights / 0.9, 0)
        return jnp.einsum("bhqk,bhkd->bhqd", weights.astype(bf16), v)

    return replace(OPERATORS["attention_train"], jax=j_grad(attention), torch=None)


def alibi(scores: Array, back: Array) -> Array:
    heads = scores.shape[1]
    return scores - (2 ** (-8 * jnp.arange(1, heads + 1) / heads))[:, None, None] * back


def ragged_dot(x: Array, w: Array, draws: Array) -> Array:
    ends = jnp.sort(draws % len(x)).at[-1].set(len(x))
    return lax.ragged_dot(x, w, jnp.diff(ends, prepend=0))


def j_transposed_conv(x: Array, w: Array) -> Array:
    taps = len(w)
    return lax.conv_general_dilated(x, w, (1,), [(taps - 1,) * 2], (taps // 4,), None, ("NWC", "WIO", "NWC"))


def t_transposed_conv(x: Tensor, w: Tensor) -> Tensor:
    return F.conv_transpose1d(x.mT, w.flip(0).permute(1, 2, 0), stride=len(w) // 4).mT


# fmt: off
VARIANTS = {
    "attention_capped": attention_with(lambda scores, back: 50 * jnp.tanh(scores / 50)),
    "attention_alibi": attention_with(alibi),
    "attention_window": attention_with(lambda scores, back: jnp.where(back < 512, scores, -1e30)),
    "attention_dropout": attention_with(lambda scores, back: scores, drops=True),
    "mlp_gemm": Workload("variants", lambda m, k, n: [B(m, k), B(k, n)], (25216, 768, 3072), (40, 24, 56),
        jnp.dot, torch.mm),
    "mlp_gemm_gelu": Workload("variants", lambda m, k, n: [B(m, k), B(k, n), B(n)], (25216, 768, 3072), (40, 24, 56),
        lambda x, w, b: jax.nn.gelu(x @ w + b, approximate=False), lambda x, w, b: F.gelu(torch.addmm(b, x, w))),
    "expert_gemm": Workload("variants", lambda m, k, n: [B(m, k), B(k, n)], (16384, 1024, 2048), (40, 24, 56),
        jnp.dot, torch.mm),
    "expert_ragged_dot": Workload("variants", lambda m, k, n, g: [B(m, k), B(g, k, n), I32(g)],
        (16384, 1024, 2048, 16), (40, 24, 56, 3), ragged_dot, None),
    "conv_transposed": Workload("variants", lambda n, t, c, taps, f: [S(n, t, c), S(taps, c, f)],
        (4, 512, 256, 256, 2), (2, 9, 8, 8, 3), j_transposed_conv, t_transposed_conv),
}

# These were chosen before any of them was timed. A fourth shape is ten times the operator's own.
OTHER_SIZES: dict[str, list[tuple[int, ...]]] = {
    "cumsum_rows": [(65536, 512), (32, 1_000_000), (8192, 4099), (10240, 50257)],
    "cumsum_long": [(1_000_000,), (12_345_677,), (200_000_000,), (500_000_000,)],
    "argsort_long": [(250_000,), (1_500_001,), (16_000_000,), (40_000_000,)],
    "sort_rows": [(262144, 64), (4096, 4096), (128, 50257), (163840, 1000)],
    "top_k_vocab": [(8, 151936), (64, 32000), (2048, 50257), (256, 1282560)],
    "top_k_router": [(16384, 64), (131072, 256), (500_000, 60), (2621440, 128)],
    "scatter_rows": [(4096, 8192), (100_000, 768), (2_000_000, 16), (163840, 4096)],
    "scatter_max": [(4_000_000, 1), (1_000_000, 16), (60_000, 500), (5_000_000, 64)],
    "conv3x3_relu": [(128, 56, 64), (256, 14, 256), (16, 64, 320)],
    "conv_strided_train": [(64, 112, 32), (256, 28, 256), (32, 64, 192)],
    "conv_stem": [(256, 160, 32), (16, 512, 64), (64, 300, 96)],
    "conv_depthwise": [(128, 112, 32), (256, 14, 576), (64, 28, 240)],
    "max_pool_train": [(256, 56, 128), (16, 256, 32), (64, 150, 96)],
    "conv_transposed": [(16, 256, 512, 16, 256), (8, 4096, 128, 8, 64), (2, 1000, 513, 1024, 1)],
}
# fmt: on


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    sizes: tuple[int, ...]

    def compile(self, platform: str) -> jax.stages.Compiled:
        sharding = jax.sharding.SingleDeviceSharding(jax.devices(platform)[0])
        types = [jax.ShapeDtypeStruct(shape, t, sharding=sharding) for t, shape in self.workload.args(*self.sizes)]
        return jax.jit(self.workload.jax).lower(*types).compile()


def all_cases() -> Iterator[Case]:
    for name, workload in (OPERATORS | VARIANTS).items():
        yield Case(name, workload, workload.big)
        for sizes in OTHER_SIZES.get(name, []):
            yield Case(f"{name}:{'x'.join(map(str, sizes))}", workload, sizes)


def disagreement(got: Tensor, want: Tensor) -> str | None:
    if not want.is_floating_point():
        return None if torch.equal(got, want) else f"{int((got != want).sum())} integers differ"
    tolerance, finite = TOLERANCES[want.dtype], want.isfinite()
    if not (finite | (got == want) | got.isnan() & want.isnan()).all():
        return "the infinities or NaNs differ"
    got, want = (it.float().where(finite, 0) for it in (got, want))
    error, norm = (got - want).abs(), want.norm()
    beyond = int((~(error <= ELEMENT_SLACK * tolerance * (want.abs() + norm / math.sqrt(want.numel())))).sum())
    is_close = not beyond and error.norm() <= tolerance * norm
    return None if is_close else f"the error is {error.norm() / norm:.1e}, and {beyond} elements are far off"


def wall_us(call: Callable[[], object]) -> float:
    def series(count: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(count)])
        return 1e6 * (time.perf_counter() - start) / count

    series(2)
    return min(series(10), series(10))


def measure(case: Case, compiled: dict[str, Any]) -> dict[str, object]:
    def share(tensors: list[Tensor]) -> dict[str, list[Array]]:
        torch.cuda.synchronize()
        return {"hlofuse": list(map(hlofuse.from_dlpack, tensors)), "xla": list(map(jnp.from_dlpack, tensors))}

    tensors = [random_input(*argument) for argument in case.workload.args(*case.sizes)]
    arguments = checked = share(tensors)
    if case.name.startswith("scatter_rows"):  # Of two updates of one row, either may win.
        checked = share([tensors[0], torch.randperm(len(tensors[0])).to(tensors[1])])
    ours, xla = (jax.block_until_ready(jax.tree.leaves(compiled[side](*checked[side]))) for side in PLATFORMS)
    pairs = zip(map(hlofuse.to_dlpack, ours), xla, strict=True)
    faults = [disagreement(torch.from_dlpack(got), torch.from_dlpack(want)) for got, want in pairs]

    def microseconds(side: str) -> float:
        call = partial(compiled[side], *arguments[side])
        return wall_us(call) if case.name in LOOPS else device_time(lambda: jax.block_until_ready(call()))[0]

    times = {side: microseconds(side) for side in PLATFORMS}
    if in_torch := case.workload.torch:
        times["torch"] = device_time(lambda: in_torch(*tensors))[0]
    return {f"{side}_us": round(micros, 1) for side, micros in times.items()} | {
        "over_best": round(times.pop("hlofuse") / min(times.values()), 3),
        "temporaries_mib": compiled["hlofuse"].memory_analysis().temp_size_in_bytes >> 20,
        "wrong": next(filter(None, faults), None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    patterns = parser.parse_args().patterns
    cases = [case for case in all_cases() if any(fnmatch(case.name, pattern) for pattern in patterns)]
    torch.backends.cudnn.benchmark = True
    with ThreadPoolExecutor(8) as threads:
        compiled = [{side: threads.submit(case.compile, it) for side, it in PLATFORMS.items()} for case in cases]
    is_right = bool(cases)
    for case, sides in zip(cases, compiled, strict=True):
        row = measure(case, {side: future.result() for side, future in sides.items()})
        print(json.dumps({"case": case.name} | row), flush=True)
        is_right &= not row["wrong"]
        torch.cuda.empty_cache()
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
