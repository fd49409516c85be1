"""The libraries that `kernelcache run` and `enable()` cache, by the names of their adapters."""

# Adapter -> the modules after whose import it is installed. The adapter is
# `kernelcache._adapters.<name>`, and has two functions that take such a module:
#
#   check(module)     raises hooks.Misfit if a private name that it needs is missing
#   install(module)   places hooks that do nothing while `hooks.is_on(name)` is false
HOOKED_AFTER = {
    "cute": ("cutlass",),
    "quack": ("quack.cache.jit", "torch._vendor.quack.cache.jit"),
    "flash_attention": ("flash_attn.cute.cache_utils",),
    "cute_jax": ("cutlass.jax.primitive",),
    "triton": ("triton",),
    "helion": ("helion",),
    "tilelang": ("tilelang",),
}
# What people also call them.
ALIASES = {
    "cutedsl": "cute",
    "cute_dsl": "cute",
    "cutlass": "cute",
    "flash_attn": "flash_attention",
    "flashattention": "flash_attention",
    "jax": "cute_jax",
    "cutlass_jax": "cute_jax",
}

enabled = False
