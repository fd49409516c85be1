"""A GPU's properties as plain data: from a recording, or from NVIDIA's published figures."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from kernelcache._host.device import Gpu


class Profile(NamedTuple):
    """`name` is the driver's, and is empty where only the architecture is known.

    `values` has the attributes of device.ATTRIBUTES, "total_memory", and "clusters of N" for the
    number of such clusters that run at once. `approximate` names those that a card may not share.
    """

    name: str
    values: dict[str, int]
    approximate: tuple[str, ...] = ()

    @property
    def capability(self) -> tuple[int, int]:
        return self.values["compute_capability_major"], self.values["compute_capability_minor"]

    @property
    def arch(self) -> str:
        return Gpu(self.name, *self.capability).arch

    def fits(self, target: str | None) -> bool:
        return self.arch.rstrip("a") == (target or "").rstrip("af")

    def as_dict(self) -> dict[str, Any]:
        approximate = {"approximate": self.approximate} if self.approximate else {}
        return {"name": self.name, **self.values, **approximate}

    @classmethod
    def from_dict(cls, fields: Any) -> Profile:
        """Raises ValueError."""
        values = dict(fields) if isinstance(fields, dict) else {}
        name, approximate = values.pop("name", None), values.pop("approximate", [])
        if not (
            isinstance(name, str)
            and name.isprintable()
            and isinstance(approximate, (list, tuple))
            and all(type(item) is str for item in approximate)
            and all(type(value) is int and 0 <= value < 1 << 63 for value in values.values())
            and {"compute_capability_major", "compute_capability_minor"} <= values.keys()
            and len(str(fields)) <= _MAX_SIZE
        ):
            raise ValueError("it is not a GPU's name and properties")
        return cls(name, values, tuple(approximate))


# A profile goes into a worker's variables.
_MAX_SIZE = 16 << 10

# From the table "Technical Specifications per Compute Capability" of the CUDA Programming Guide.
_EVERY_GPU = {
    **dict.fromkeys(("max_threads_per_block", "max_block_dim_x", "max_block_dim_y"), 1024),
    **dict.fromkeys(("max_grid_dim_y", "max_grid_dim_z"), 65535),
    **dict.fromkeys(("max_registers_per_block", "max_registers_per_multiprocessor"), 64 << 10),
    **dict.fromkeys(("integrated", "multi_gpu_board"), 0),
    "max_block_dim_z": 64,
    "max_grid_dim_x": (1 << 31) - 1,
    "max_shared_memory_per_block": 48 << 10,
    "total_constant_memory": 64 << 10,
    "warp_size": 32,
    "cooperative_launch": 1,
}
# For each multiprocessor: threads, blocks and KiB of shared memory.
_ARCHITECTURES = {
    75: (1024, 16, 64),
    80: (2048, 32, 164),
    86: (1536, 16, 100),
    89: (1536, 24, 100),
    90: (2048, 32, 228),
    100: (2048, 32, 228),
    103: (2048, 32, 228),
    120: (1536, 24, 100),
}
# From the data sheets. The first of each architecture stands in where only a target is given.
# The driver's name, capability, multiprocessors, GiB of memory, MiB of L2, bits of the memory
# bus, and MHz of the cores and of the memory.
_MODELS = {
    "t4": ("Tesla T4", 75, 40, 16, 4, 256, 1590, 5001),
    "a100": ("NVIDIA A100-SXM4-80GB", 80, 108, 80, 40, 5120, 1410, 1593),
    "a100-40gb": ("NVIDIA A100-SXM4-40GB", 80, 108, 40, 40, 5120, 1410, 1215),
    "a100-pcie": ("NVIDIA A100 80GB PCIe", 80, 108, 80, 40, 5120, 1410, 1512),
    "a10": ("NVIDIA A10", 86, 72, 24, 6, 384, 1695, 6251),
    "a10g": ("NVIDIA A10G", 86, 80, 24, 6, 384, 1710, 6251),
    "rtx3090": ("NVIDIA GeForce RTX 3090", 86, 82, 24, 6, 384, 1695, 9751),
    "l40s": ("NVIDIA L40S", 89, 142, 48, 96, 384, 2520, 9001),
    "l4": ("NVIDIA L4", 89, 58, 24, 48, 192, 2040, 6251),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 89, 128, 24, 72, 384, 2520, 10501),
    "h100": ("NVIDIA H100 80GB HBM3", 90, 132, 80, 50, 5120, 1980, 2619),
    "h100-pcie": ("NVIDIA H100 PCIe", 90, 114, 80, 50, 5120, 1755, 1593),
    "h200": ("NVIDIA H200", 90, 132, 141, 60, 6144, 1980, 3201),
    "b200": ("NVIDIA B200", 100, 148, 180, 126, 8192, 1965, 3996),
    "gb200": ("NVIDIA GB200", 100, 152, 186, 126, 8192, 2062, 3996),
    "rtx5090": ("NVIDIA GeForce RTX 5090", 120, 170, 32, 96, 512, 2407, 14001),
}
# Data sheets round these, and drivers and board makers change them.
_APPROXIMATE = (
    *("total_memory", "l2_cache_size", "global_memory_bus_width", "clock_rate"),
    *("memory_clock_rate", "max_blocks_per_multiprocessor"),
)


def _of_architecture(capability: int) -> dict[str, int]:
    major, minor = divmod(capability, 10)
    values = {"compute_capability_major": major, "compute_capability_minor": minor, **_EVERY_GPU}
    if capability in _ARCHITECTURES:
        threads, blocks, shared = _ARCHITECTURES[capability]
        reserved = 1 if major >= 8 else 0
        values |= {
            "max_threads_per_multiprocessor": threads,
            "max_blocks_per_multiprocessor": blocks,
            "max_shared_memory_per_multiprocessor": shared << 10,
            "max_shared_memory_per_block_optin": (shared - reserved) << 10,
            "reserved_shared_memory_per_block": reserved << 10,
            "cluster_launch": int(major >= 9),
        }
    return values


def _plain(word: str) -> str:
    return re.sub("nvidia|geforce|tesla|[^a-z0-9]", "", word.lower())


def named(word: object) -> Profile:
    """By its short name or the driver's, in any spelling. Raises ValueError."""
    wanted = re.sub(r"(sxm\d?|80gb)$", "", _plain(str(word)))
    for short, (name, capability, count, memory, l2, bus, clock, memory_clock) in _MODELS.items():
        if wanted == _plain(short) or _plain(str(word)) == _plain(name):
            values = _of_architecture(capability) | {
                "multiprocessor_count": count,
                "total_memory": memory << 30,
                "l2_cache_size": l2 << 20,
                "global_memory_bus_width": bus,
                "clock_rate": clock * 1000,
                "memory_clock_rate": memory_clock * 1000,
            }
            return Profile(name, values, _APPROXIMATE)
    raise ValueError(
        f"there is no profile of {word!r}; there are {', '.join(_MODELS)}. For another GPU, "
        "record the job on it and use `kernelcache precompile`"
    )


def of_target(target: str | None) -> Profile | None:
    """With no name, and the figures of a common GPU of that generation. None unless NVIDIA's."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", target or "")
    if match is None:
        return None
    capability = int(match[1])
    like = min(_MODELS, key=lambda short: abs(_MODELS[short][1] - capability))
    return Profile("", named(like).values | _of_architecture(capability))
