"""The operations that go to libraries or have lowering rules of their own, beside JAX on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

X = np.random.default_rng(0).standard_normal((2, 12, 12), np.float32)


def on_both(function, *arguments):
    results = [jax.jit(function)(*jax.device_put(arguments, jax.devices(name)[0])) for name in ("hlofuse", "cpu")]
    return zip(*map(jax.tree.leaves, results), strict=True)


def gram(x):
    return jnp.matmul(x, x.mT, precision="highest") + 12 * jnp.eye(12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.grad(lambda x: jnp.linalg.cholesky(gram(x)).sum())(x),
        lambda x: jnp.linalg.solve(x + 6 * jnp.eye(12), x),
        lambda x: jnp.linalg.qr(x[:, :, :10]),
        lambda x: jax.tree.map(abs, (*jnp.linalg.eigh(gram(x)), *jnp.linalg.svd(x))),
        lambda x: (jnp.fft.rfft2(x), jnp.fft.irfft2(x + 1j * x.mT), jnp.fft.ifft(x, axis=1)),
    ],
)
def test_linear_algebra_and_transforms(function):
    with jax.default_matmul_precision("highest"):
        for ours, theirs in on_both(function, X):
            assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
def test_random_bits_are_those_of_xla(algorithm):
    def bits(key):
        kinds = [((3, 5), np.uint32), ((3, 4), np.uint8), ((), np.uint16)]
        return [lax.rng_bit_generator(key, shape, dtype, algorithm) for shape, dtype in kinds]

    for ours, theirs in on_both(bits, np.array([1, 2, 3, 4], np.uint32)):
        assert_array_equal(ours, theirs)


def test_a_weighted_quantile_sums_along_what_it_has_sorted():
    def quantiles(x, shares, weights):
        return jnp.quantile(x, shares, axis=0, weights=weights, method="inverted_cdf")

    x, weights = np.random.default_rng(0).uniform(0.1, 1, (2, 4, 3, 5)).astype(np.float32)
    for ours, theirs in on_both(quantiles, x, np.array([0.25, 0.5, 0.75], np.float32), weights):
        assert_array_equal(ours, theirs)


def test_ragged_dot_and_its_gradients():
    def loss(x, w, sizes):
        return jnp.sin(lax.ragged_dot(x, w, sizes, precision="highest")).sum()

    arguments = X.reshape(24, 12), X[:, :, :5], np.array([7, 15], np.int32)
    assert jax.jit(loss).lower(*arguments).as_text().count("hlofuse.ragged_dot") == 1
    for ours, theirs in on_both(jax.value_and_grad(loss, (0, 1)), *arguments):
        assert_allclose(ours, theirs, atol=1e-4)
