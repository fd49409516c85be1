"""A tuning with no library behind it."""

from kernelcache._engine.lookup import Lookup
from kernelcache._tuning.tuning import Tuning


def tuned(name, tune, restore=str, dsl="test", n="1"):
    class Given(Tuning):
        def key(self, inputs):
            inputs.argument("n", n)

    tuning = Given(name, dsl)
    tuning.tune, tuning.restore, tuning.untuned = tune, restore, restore
    return tuning.result(Lookup(tuning.op, dsl))
