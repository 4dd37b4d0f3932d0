#!/usr/bin/env python3
"""Times one step of a program of models.py or families.py through `jax.jit`, on the platform that JAX_PLATFORMS names.

It prints one JSON line. `wall_us` is one step of a warm series, queued back to back, on the program's own arguments;
donated ones are carried from step to step. `compile_s` is a cold compile, autotuning included. `peak_mib` is arguments,
results and temporaries. `samples` has some elements of each result of the first step, a complex one as two.
"""

import argparse
import json
import os
import time
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["CUDA_CACHE_DISABLE"] = "1"

import jax
import numpy as np

SAMPLED = 1024
SERIES_US = 500_000


def parts(results: object) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


class Steps:
    """Calls a compiled step again and again. Each donated argument is replaced by the first free result of its type."""

    def __init__(self, compiled: jax.stages.Compiled, arguments: list[Any], donated: tuple[int, ...]) -> None:
        def types(tree: object) -> object:
            return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)

        self.compiled, self.arguments = compiled, arguments
        free = dict(enumerate(map(types, parts(compiled.out_info))))
        self.carried = {}
        for index in donated:
            self.carried[index] = next(at for at, found in free.items() if found == types(arguments[index]))
            del free[self.carried[index]]

    def run(self, count: int) -> object:
        for _ in range(count):
            results = self.compiled(*self.arguments)
            for index, at in self.carried.items():
                self.arguments[index] = parts(results)[at]
        return jax.block_until_ready(results)

    def wall_us(self) -> float:
        def series(count: int) -> float:
            start = time.perf_counter()
            self.run(count)
            return 1e6 * (time.perf_counter() - start) / count

        series(2)
        count = max(3, min(1000, int(SERIES_US / series(2))))
        return min(series(count), series(count))


def sample(result: jax.Array) -> list[float | None]:
    """JSON has no NaN or infinity, so those are null."""
    flat = np.asarray(result).ravel()
    picked = flat[:: flat.size // SAMPLED + 1]
    reals = picked.astype(np.complex128).view(np.float64) if np.iscomplexobj(picked) else picked.astype(np.float64)
    return [float(value) if np.isfinite(value) else None for value in reals]


def main() -> None:
    # Whoever only takes `Steps` needs none of their packages.
    import families
    import models

    programs = models.PROGRAMS | families.PROGRAMS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=programs)
    parser.add_argument("--small", action="store_true", help="at a size that a CPU runs in moments")
    parser.add_argument("--cudnn", action="store_true", help="send jax.nn.dot_product_attention to cuDNN")
    parser.add_argument("--untimed", action="store_true", help="run one step, for its results")
    options = parser.parse_args()

    program = programs[options.name](options.small)
    arguments = list(jax.block_until_ready(program.make_args()))
    if options.cudnn:
        jax.nn.dot_product_attention = partial(jax.nn.dot_product_attention, implementation="cudnn")
    lowered = jax.jit(program.fn, donate_argnums=program.donate_argnums).lower(*arguments)
    start = time.perf_counter()
    compiled = lowered.compile()
    compile_s = time.perf_counter() - start

    steps = Steps(compiled, arguments, program.donate_argnums)
    samples = [sample(result) for result in jax.tree.leaves(steps.run(1))]
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    row = {
        "wall_us": None if options.untimed else steps.wall_us(),
        "compile_s": compile_s,
        "peak_mib": (peak - memory.alias_size_in_bytes) >> 20,
        "samples": samples,
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
