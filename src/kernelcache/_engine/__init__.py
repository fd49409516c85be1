"""From a call to its result and its event. `attempt.py` has the whole flow."""
