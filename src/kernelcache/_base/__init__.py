"""Keys, entries, events, settings and the state of this process. It knows no compiler."""
