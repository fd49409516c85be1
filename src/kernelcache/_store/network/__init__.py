"""What remotes and bundles by URL share. A job's own process imports none of it."""
