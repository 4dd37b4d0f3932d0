"""Eight whole programs of families that the compiler was not tuned on, as JAX users write them.

`PROGRAMS[name](small)` gives a step and its arguments. `small` is for checking on the simulator.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax, random

from models import BF16, F32, Program

Tree = Any


class Draw:
    """Makes weights and data on the host, so that every platform gets the same."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return jnp.asarray(self.rng.standard_normal(shape, np.float32) * np.float32(scale))

    def ids(self, limit: int, *shape: int) -> Array:
        return jnp.asarray(self.rng.integers(0, limit, shape, np.int32))

    def matrix(self, rows: int, columns: int) -> Array:
        return self.normal(rows, columns, scale=rows**-0.5)

    def mlp(self, *widths: int) -> list[tuple[Array, Array]]:
        return [(self.matrix(a, b), self.normal(b, scale=0.1)) for a, b in pairwise(widths)]


def training(
    loss: Callable[..., Array], optimizer: optax.GradientTransformation, make: Callable[[Draw], tuple[Tree, ...]]
) -> Program:
    """`make` gives the parameters and then the batch."""

    def step(params: Tree, state: Tree, *batch: Array) -> tuple[Tree, Tree, Array]:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def make_args() -> tuple[Any, ...]:
        params, *batch = make(Draw())
        return params, optimizer.init(params), *batch

    return Program(step, make_args, (0, 1))


def in_bf16(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.astype(BF16), tree)


def mlp(layers: Tree, x: Array, activation: Callable[[Array], Array] = jax.nn.relu) -> Array:
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    weight, bias = layers[-1]
    return jnp.asarray(x @ weight + bias)


def rms_norm(x: Array, scale: Array) -> Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def t5_train(small: bool) -> Program:
    """T5 1.1 small on padded sentences: relative position biases, cross attention and Adafactor."""
    batch, source, target, width, hidden, heads, layers, vocab = (
        (2, 24, 16, 32, 48, 2, 1, 100) if small else (32, 512, 128, 512, 1024, 6, 6, 32128)
    )
    head, buckets = (16 if small else 64), 32

    def position_bias(table: Array, length: int) -> Array:
        offset = jnp.arange(length)[None] - jnp.arange(length)[:, None]
        far = 8 + (jnp.log(jnp.maximum(abs(offset), 8) / 7.99) / np.log(16) * 8).astype(jnp.int32)
        bucket = jnp.where(abs(offset) < 8, abs(offset), jnp.minimum(far, 15)) + 16 * (offset > 0)
        return jnp.einsum("qkn,nh->hqk", jax.nn.one_hot(bucket, buckets, dtype=table.dtype), table)

    def attend(p: Tree, x: Array, memory: Array | None, mask: Array, bias: Array | float) -> Array:
        normed = rms_norm(x, p["norm"])
        memory = normed if memory is None else memory
        q, k, v = (
            (it @ p[name]).reshape(batch, -1, heads, head) for name, it in (("q", normed), ("k", memory), ("v", memory))
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q * head**-0.5, k).astype(F32) + bias
        weights = jax.nn.softmax(jnp.where(mask, scores, -1e9)).astype(BF16)
        return jnp.asarray(x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(batch, -1, heads * head) @ p["o"])

    def feed_forward(p: Tree, x: Array) -> Array:
        normed = rms_norm(x, p["norm"])
        return jnp.asarray(x + (jax.nn.gelu(normed @ p["gate"]) * (normed @ p["up"])) @ p["down"])

    def loss(params: Tree, inputs: Array, lengths: Array, outputs: Array) -> Array:
        p = in_bf16(params)
        present = (jnp.arange(source) < lengths[:, None])[:, None, None]
        memory, bias = p["embed"][inputs], position_bias(p["encoder_bias"], source)
        for own, dense in p["encoder"]:
            memory = feed_forward(dense, attend(own, memory, None, present, bias))
        memory = rms_norm(memory, p["encoder_norm"])
        x, bias = p["embed"][outputs[:, :-1]], position_bias(p["decoder_bias"], target)
        for own, cross, dense in p["decoder"]:
            x = attend(own, x, None, jnp.tri(target, dtype=bool), bias)
            x = feed_forward(dense, attend(cross, x, memory, present, 0.0))
        logits = (rms_norm(x, p["decoder_norm"]) @ p["out"]).astype(F32)
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, outputs[:, 1:]))

    def make(draw: Draw) -> tuple[Tree, ...]:
        def attention() -> Tree:
            inputs = {name: draw.matrix(width, heads * head) for name in "qkv"}
            return inputs | {"o": draw.matrix(heads * head, width), "norm": jnp.ones(width)}

        def dense() -> Tree:
            inputs = {name: draw.matrix(width, hidden) for name in ("gate", "up")}
            return inputs | {"down": draw.matrix(hidden, width), "norm": jnp.ones(width)}

        params = {
            "embed": draw.normal(vocab, width),
            "out": draw.matrix(width, vocab),
            "encoder": [(attention(), dense()) for _ in range(layers)],
            "decoder": [(attention(), attention(), dense()) for _ in range(layers)],
        }
        for stack in ("encoder", "decoder"):
            params |= {f"{stack}_bias": draw.normal(buckets, heads), f"{stack}_norm": jnp.ones(width)}
        lengths = source - draw.ids(source // 2, batch)
        return params, draw.ids(vocab, batch, source), lengths, draw.ids(vocab, batch, target + 1)

    return training(loss, optax.adafactor(1e-3), make)


def mamba_train(small: bool) -> Program:
    """A selective state-space model on bytes, its recurrence by `lax.associative_scan`."""
    batch, length, width, states, layers = (2, 16, 16, 4, 1) if small else (4, 1024, 256, 16, 4)
    inner, rank, taps = 2 * width, width // 8, 4

    def compose(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] * b[0], a[1] * b[0] + b[1]

    def mixer(p: Tree, x: Array) -> Array:
        u, gate = jnp.split(rms_norm(x, p["norm"]) @ p["in"], 2, -1)
        u = lax.conv_general_dilated(
            u, p["taps"], (1,), [(taps - 1, 0)], dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=inner
        )
        u = jax.nn.silu(u)
        step, b, c = jnp.split(u @ p["select"], [rank, rank + states], -1)
        step = jax.nn.softplus(step @ p["step"] - 3)
        decay = jnp.exp(-step[..., None] * jnp.exp(p["log_rate"]))
        _, state = lax.associative_scan(compose, (decay, (step * u)[..., None] * b[:, :, None]), axis=1)
        y = jnp.einsum("bldn,bln->bld", state, c) + u * p["skip"]
        return jnp.asarray(x + (y * jax.nn.silu(gate)) @ p["out"])

    def loss(p: Tree, text: Array) -> Array:
        x = p["embed"][text[:, :-1]]
        for layer in p["layers"]:
            x = mixer(layer, x)
        logits = rms_norm(x, p["norm"]) @ p["embed"].T
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]))

    def make(draw: Draw) -> tuple[Tree, ...]:
        def layer() -> Tree:
            return {
                "norm": jnp.ones(width),
                "in": draw.matrix(width, 2 * inner),
                "taps": draw.normal(taps, 1, inner, scale=0.5),
                "select": draw.matrix(inner, rank + 2 * states),
                "step": draw.matrix(rank, inner),
                "log_rate": jnp.tile(jnp.log(jnp.arange(1.0, states + 1)), (inner, 1)),
                "skip": jnp.ones(inner),
                "out": draw.matrix(inner, width),
            }

        params = {"embed": draw.matrix(256, width), "layers": [layer() for _ in range(layers)], "norm": jnp.ones(width)}
        return params, draw.ids(256, batch, length + 1)

    return training(loss, optax.adamw(1e-3), make)


def graph_attention_train(small: bool) -> Program:
    """A graph attention network on a graph of ogbn-arxiv's size, with a softmax over each node's edges."""
    nodes, edges, features, heads, head, classes = (
        (50, 300, 12, 2, 8, 5) if small else (169343, 1166243, 128, 4, 32, 40)
    )

    def layer(p: Tree, x: Array, senders: Array, receivers: Array) -> Array:
        h = (x @ p["weight"]).reshape(nodes, heads, head)
        scores = jax.nn.leaky_relu((h * p["from"]).sum(-1)[senders] + (h * p["to"]).sum(-1)[receivers], 0.2)
        weights = jnp.exp(scores - lax.stop_gradient(jax.ops.segment_max(scores, receivers, nodes))[receivers])
        weights /= jax.ops.segment_sum(weights, receivers, nodes)[receivers]
        gathered = jax.ops.segment_sum(weights[..., None] * h[senders], receivers, nodes).reshape(nodes, -1)
        return jax.nn.elu(jax.nn.standardize(gathered + x @ p["skip"]))

    def loss(p: Tree, x: Array, senders: Array, receivers: Array, labels: Array) -> Array:
        for each in p["layers"]:
            x = layer(each, x, senders, receivers)
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(mlp(p["out"], x), labels))

    def make(draw: Draw) -> tuple[Tree, ...]:
        layers = [
            {name: draw.matrix(width, heads * head) for name in ("weight", "skip")}
            | {name: draw.normal(heads, head, scale=0.2) for name in ("from", "to")}
            for width in (features, heads * head, heads * head)
        ]
        graph = draw.normal(nodes, features), draw.ids(nodes, edges), draw.ids(nodes, edges)
        return {"layers": layers, "out": draw.mlp(heads * head, classes)}, *graph, draw.ids(classes, nodes)

    return training(loss, optax.adam(1e-3), make)


def recommender_train(small: bool) -> Program:
    """A deep and cross network on 26 tables of embeddings, with Adagrad."""
    batch, rows, width, rank, hidden = (16, 50, 8, 8, 16) if small else (8192, 2000, 64, 256, 1024)
    tables = [rows * (1 + i * i % 37) for i in range(3 if small else 26)]
    joined = (len(tables) + 1) * width

    def loss(p: Tree, dense: Array, ids: Array, clicks: Array) -> Array:
        embedded = [table[ids[:, i] % len(table)] for i, table in enumerate(p["tables"])]
        first = x = jnp.concatenate([mlp(p["bottom"], jnp.log1p(abs(dense))), *embedded], -1)
        for down, up, bias in p["cross"]:
            x += first * (x @ down @ up + bias)
        return jnp.mean(optax.sigmoid_binary_cross_entropy(mlp(p["top"], x)[:, 0], clicks))

    def make(draw: Draw) -> tuple[Tree, ...]:
        params = {
            "tables": [draw.normal(size, width, scale=0.3) for size in tables],
            "bottom": draw.mlp(13, hidden // 2, hidden // 4, width),
            "cross": [
                (draw.matrix(joined, rank), draw.matrix(rank, joined), draw.normal(joined, scale=0.1)) for _ in range(3)
            ],
            "top": draw.mlp(joined, hidden, hidden // 2, hidden // 4, 1),
        }
        return params, draw.normal(batch, 13), draw.ids(2**30, batch, len(tables)), draw.ids(2, batch).astype(F32)

    return training(loss, optax.adagrad(0.01), make)


def radiance_field_train(small: bool) -> Program:
    """NeRF: stratified samples along rays, positional encodings, an MLP with a skip, and volume rendering."""
    rays, samples, width, octaves = (8, 16, 16, 3) if small else (4096, 128, 256, 10)

    def encode(x: Array, count: int) -> Array:
        angles = (x[..., None, :] * 2.0 ** jnp.arange(count)[:, None]).reshape(*x.shape[:-1], -1)
        return jnp.concatenate([x, jnp.sin(angles), jnp.cos(angles)], -1).astype(BF16)

    def loss(params: Tree, origins: Array, directions: Array, colours: Array, seed: Array) -> Array:
        p = in_bf16(params)
        directions /= jnp.linalg.norm(directions, axis=-1, keepdims=True)
        depths = 2 + 4 * (jnp.arange(samples) + random.uniform(random.key(seed), (rays, samples))) / samples
        place = encode(origins[:, None] + depths[..., None] * directions[:, None], octaves)
        view = jnp.broadcast_to(encode(directions, 4)[:, None], (rays, samples, 27))
        h = mlp(p["late"], jnp.concatenate([jax.nn.relu(mlp(p["early"], place)), place], -1))
        density = jax.nn.softplus(mlp(p["density"], h)[..., 0].astype(F32))
        rgb = jax.nn.sigmoid(mlp(p["colour"], jnp.concatenate([h, view], -1)).astype(F32))
        thickness = density * jnp.diff(depths, append=jnp.full((rays, 1), 6.0))
        weights = -jnp.expm1(-thickness) * jnp.exp(thickness - jnp.cumsum(thickness, -1))
        return jnp.mean(((weights[..., None] * rgb).sum(1) - jax.nn.sigmoid(colours)) ** 2)

    def make(draw: Draw) -> tuple[Tree, ...]:
        encoded = 3 + 6 * octaves
        params = {
            "early": draw.mlp(encoded, *[width] * 4),
            "late": draw.mlp(width + encoded, *[width] * 4),
            "density": draw.mlp(width, 1),
            "colour": draw.mlp(width + 27, width // 2, 3),
        }
        return params, draw.normal(rays, 3), draw.normal(rays, 3), draw.normal(rays, 3), draw.ids(1000)

    return training(loss, optax.adam(5e-4), make)


def policy_update(small: bool) -> Program:
    """PPO on pendulums, all on the device: a rollout, advantages, and shuffled minibatches."""
    pendulums, steps, width, minibatches = (8, 4, 16, 2) if small else (2048, 64, 128, 8)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4, eps=1e-5))

    def observe(state: Array) -> Array:
        return jnp.stack([jnp.cos(state[:, 0]), jnp.sin(state[:, 0]), state[:, 1] / 8], -1)

    def swing(state: Array, torque: Array) -> tuple[Array, Array]:
        angle, speed = state.T
        speed = jnp.clip(speed + 0.02 * (15 * jnp.sin(angle) + 3 * jnp.clip(torque, -2, 2)), -8, 8)
        return jnp.stack([angle + 0.02 * speed, speed]), jnp.cos(angle) - 0.01 * speed**2

    def judge(p: Tree, seen: Array) -> tuple[Array, Array]:
        return mlp(p["actor"], seen, jnp.tanh)[:, 0], mlp(p["critic"], seen, jnp.tanh)[:, 0]

    def loss(p: Tree, seen: Array, action: Array, old: Array, advantage: Array, target: Array) -> Array:
        mean, value = judge(p, seen)
        ratio = jnp.exp(jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(p["log_std"])) - old)
        advantage = jax.nn.standardize(advantage)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        return jnp.mean(0.25 * (value - target) ** 2 - gain)

    def update(p: Tree, moments: Tree, state: Array, seed: Array) -> tuple[Tree, Tree, Array, Array]:
        def act(state: Array, key: Array) -> tuple[Array, Tree]:
            seen, std = observe(state), jnp.exp(p["log_std"])
            mean, value = judge(p, seen)
            action = mean + std * random.normal(key, mean.shape)
            state, reward = jax.vmap(swing)(state, action)
            return state, (seen, action, jax.scipy.stats.norm.logpdf(action, mean, std), value, reward)

        def look_back(later: Tree, now: Tree) -> tuple[Tree, Array]:
            (advantage, next_value), (value, reward) = later, now
            advantage = reward + 0.99 * next_value - value + 0.99 * 0.95 * advantage
            return (advantage, value), advantage

        def learn(carry: Tree, minibatch: Tree) -> tuple[Tree, Array]:
            value, grads = jax.value_and_grad(loss)(carry[0], *minibatch)
            updates, moments = optimizer.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), moments), value

        acting, shuffling = random.split(random.key(seed))
        state, (seen, action, old, value, reward) = lax.scan(act, state, random.split(acting, steps))
        last = jnp.zeros(pendulums), judge(p, observe(state))[1]
        _, advantage = lax.scan(look_back, last, (value, reward), reverse=True)
        order = random.permutation(shuffling, steps * pendulums).reshape(minibatches, -1)
        data = [it.reshape(-1, *it.shape[2:])[order] for it in (seen, action, old, advantage, advantage + value)]
        (learnt, moments), losses = lax.scan(learn, (p, moments), data)
        return learnt, moments, state, losses

    def make_args() -> tuple[Any, ...]:
        draw = Draw()
        params: Tree = {name: draw.mlp(3, width, width, 1) for name in ("actor", "critic")}
        params["log_std"] = jnp.full((), -0.5, F32)
        return params, optimizer.init(params), draw.normal(pendulums, 2), draw.ids(1000)

    return Program(update, make_args, (0, 1, 2))


def hamiltonian_sampling(small: bool) -> Program:
    """Hamiltonian Monte Carlo for a hierarchical logistic regression, many chains under `vmap`."""
    chains, rows, features, groups, draws, leaps = (8, 40, 5, 3, 2, 2) if small else (1024, 5000, 50, 85, 8, 16)
    size = 0.005

    def sample(starts: Array, x: Array, group: Array, y: Array, seed: Array) -> tuple[Array, Array, Array]:
        def energy(q: Array) -> Array:
            slopes, offsets, log_spread = q[:features], q[features:-1], q[-1]
            logits = x @ slopes + jnp.exp(log_spread) * offsets[group]
            return 0.5 * jnp.sum(q**2) + jnp.sum(jax.nn.softplus(logits) - y * logits)

        def leap(_: Array, state: Tree) -> Tree:
            q, momentum, slope = state
            momentum -= size / 2 * slope
            q += size * momentum
            slope = jax.grad(energy)(q)
            return q, momentum - size / 2 * slope, slope

        def transition(q: Array, key: Array) -> tuple[Array, tuple[Array, Array]]:
            kick, coin = random.split(key)
            momentum = random.normal(kick, q.shape)
            before, slope = jax.value_and_grad(energy)(q)
            proposal, after, _ = lax.fori_loop(0, leaps, leap, (q, momentum, slope))
            chance = jnp.minimum(1, jnp.exp(before - energy(proposal) + 0.5 * jnp.sum(momentum**2 - after**2)))
            q = jnp.where(random.uniform(coin) < chance, proposal, q)
            return q, (q, chance)

        keys = random.split(random.key(seed), (chains, draws))
        drawn, chances = jax.vmap(lambda q, keys: lax.scan(transition, q, keys)[1])(starts, keys)
        return drawn.mean((0, 1)), drawn.std((0, 1)), chances.mean(0)

    def make_args() -> tuple[Any, ...]:
        draw = Draw()
        data = draw.normal(rows, features), draw.ids(groups, rows), draw.ids(2, rows).astype(F32)
        return draw.normal(chains, features + groups + 1, scale=0.1), *data, draw.ids(1000)

    return Program(sample, make_args)


def molecular_dynamics(small: bool) -> Program:
    """Lennard-Jones atoms in a periodic box: a list of neighbours, then Verlet steps with forces by `jax.grad`."""
    side, neighbours, steps = (3, 8, 2) if small else (24, 96, 20)
    atoms, box, cutoff, dt = side**3, 1.1 * side, 2.5, 0.002

    def squared_distance(a: Array, b: Array) -> Array:
        apart = a - b
        return jnp.sum((apart - box * jnp.round(apart / box)) ** 2, -1)

    def energy(places: Array, near: Array) -> Array:
        r2 = squared_distance(places[:, None], places[near])
        sixth = r2**-3
        return 2 * jnp.sum(jnp.where(r2 < cutoff**2, sixth * (sixth - 1), 0))

    def advance(places: Array, speeds: Array) -> tuple[Array, Array, Array]:
        near = lax.top_k(-squared_distance(places[:, None], places), neighbours + 1)[1][:, 1:]

        def verlet(state: Tree, _: None) -> tuple[Tree, Array]:
            places, speeds, slope = state
            speeds -= dt / 2 * slope
            places += dt * speeds
            potential, slope = jax.value_and_grad(energy)(places, near)
            return (places, speeds - dt / 2 * slope, slope), potential

        (places, speeds, _), potentials = lax.scan(
            verlet, (places, speeds, jax.grad(energy)(places, near)), length=steps
        )
        return places, speeds, potentials

    def make_args() -> tuple[Any, ...]:
        draw = Draw()
        lattice = 1.1 * np.indices((side,) * 3, np.float32).reshape(3, -1).T
        return lattice + draw.normal(atoms, 3, scale=0.03), draw.normal(atoms, 3)

    return Program(advance, make_args, (0, 1))


PROGRAMS: dict[str, Callable[[bool], Program]] = {
    make.__name__: make
    for make in (
        t5_train,
        mamba_train,
        graph_attention_train,
        recommender_train,
        radiance_field_train,
        policy_update,
        hamiltonian_sampling,
        molecular_dynamics,
    )
}
