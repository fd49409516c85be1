"""Each adapter knows one DSL or library. Only adapters import one."""
