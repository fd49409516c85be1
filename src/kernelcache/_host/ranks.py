"""Whether this process is one of several ranks, and whether they have talked."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from kernelcache._host import environment

# Each launcher's variable that marks a rank, and those for how many ranks there are.
_LAUNCHERS = {
    "RANK": ("WORLD_SIZE",),
    "LOCAL_RANK": ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    "SLURM_STEP_ID": ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    "OMPI_COMM_WORLD_RANK": ("OMPI_COMM_WORLD_SIZE",),
    "PMI_RANK": ("PMI_SIZE",),
    "PMIX_RANK": ("OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"),
}


def has_several_ranks() -> bool:
    """In doubt it does: a rank that is not told how many there are may be one of many."""
    variables = environment.snapshot()
    for rank, sizes in _LAUNCHERS.items():
        size = next((variables[name].strip() for name in sizes if variables.get(name)), None)
        if size != "1" and (size is not None or variables.get(rank)):
            return True
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return has_several_of_jax()


def has_several_of_jax() -> bool:
    return bool(jaxs_process())


def jaxs_process() -> str:
    """Which of several this is, or nothing. `jax.process_index` would start the backend."""
    jax: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    count = getattr(jax, "num_processes", None) or 1
    return f"{jax.process_id} of {count}" if count > 1 else ""


def must_start_jax_together() -> bool:
    """Whether JAX's next operation starts its backend, which waits for all the other processes."""
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    return has_several_of_jax() and not backends


def torchs_groups() -> dict[str, Any]:
    """The process groups, by name."""
    distributed: Any = sys.modules.get("torch.distributed")
    if not (hasattr(distributed, "is_initialized") and distributed.is_initialized()):
        return {}
    return {name: group for group, name in distributed.distributed_c10d._world.pg_names.items()}


def collectives_begun() -> dict[str, list[int]]:
    """How many in each of torch's groups, by whichever interface."""
    found: dict[str, list[int]] = {}
    for name, group in torchs_groups().items():
        found[name] = []
        for device in group._device_types:
            with contextlib.suppress(RuntimeError):  # this backend does not count
                found[name].append(group._get_backend(device)._get_sequence_number_for_group())
    return found
