"""The state of this process: its environment, GPU, imports and warnings."""
