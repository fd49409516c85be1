"""Every program that a test starts runs this. It takes a third off the time to import a DSL."""

import atexit
import gc
import sys

gc.set_threshold(100000)
# Searching torch for garbage at the exit takes a second.
atexit.register(lambda: "torch" in sys.modules and gc.freeze())
