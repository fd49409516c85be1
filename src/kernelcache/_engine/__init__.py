"""From a call to its event. Read `compiles`, then `fetch`, then `lookup`."""
