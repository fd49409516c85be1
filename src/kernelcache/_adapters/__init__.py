"""One module or folder for each library. Only adapters import a compiler.

These declarations are the entry points that pyproject.toml registers.
"""

from kernelcache._base.adapters import Adapter

CUTE = Adapter(
    "cute",
    f"{__name__}.cute",
    after="cutlass",
    aliases=["cutedsl", "cute_dsl", "cutlass"],
    compilers={"cutlass": "nvidia_cutlass_dsl", "tvm_ffi": "apache_tvm_ffi"},
    replays={"cute_hardware_probe": f"{__name__}.cute.hardware:replay"},
    traces=True,
)
QUACK = Adapter(
    "quack",
    f"{__name__}.quack",
    after=["quack.cache.jit", "torch._vendor.quack.cache.jit"],
    needs=["cutlass"],
)
FLASH_ATTENTION = Adapter(
    "flash_attention",
    f"{__name__}.flash_attention",
    after="flash_attn.cute.cache_utils",
    aliases=["flash_attn", "flashattention"],
    needs=["cutlass"],
)
CUTE_JAX = Adapter(
    "cute_jax",
    f"{__name__}.cute_jax",
    after="cutlass.jax.primitive",
    aliases=["jax", "cutlass_jax"],
    needs=["jax"],
)
TRITON = Adapter(
    "triton",
    f"{__name__}.triton",
    after="triton",
    compilers={"triton": "triton"},
    replays={"triton": f"{__name__}.triton.recording:replay"},
)
HELION = Adapter("helion", f"{__name__}.helion", after="helion", compilers={"helion": "helion"})
TILELANG = Adapter(
    "tilelang",
    f"{__name__}.tilelang",
    after="tilelang",
    compilers={"tilelang": "tilelang"},
    replays={"tilelang": f"{__name__}.tilelang.recording:replay"},
)
