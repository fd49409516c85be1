"""One training step of a small transformer in JAX."""

import os
import time

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
import jax.numpy as jnp

imported = time.time()


def loss(layers, x):
    for qkv, up, down in layers:
        q, k, v = jnp.split(x @ qkv, 3, -1)
        x = jax.nn.standardize(x + jax.nn.softmax(q @ k.swapaxes(1, 2) / 23) @ v)
        x = x + jax.nn.gelu(x @ up) @ down
    return (x.astype("f4") ** 2).mean()


def rand(i, *shape):
    return jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) / 23


layers = [(rand(i, 512, 1536), rand(i, 512, 2048), rand(i, 2048, 512)) for i in range(6)]
value, _ = jax.jit(jax.value_and_grad(loss))(layers, rand(9, 4, 256, 512))
print("RESULT", imported, round(float(value), 1))
