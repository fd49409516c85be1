"""numba: functions for the CPU in `cpu`, and numba-cuda's kernels in `gpu`."""
