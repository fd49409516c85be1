"""What a compile depends on. An irrelevant input costs a miss. A missing one serves stale code."""
