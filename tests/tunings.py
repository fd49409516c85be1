"""A tuning with no library behind it."""

from kernelcache import adapter


def tuned(name, tune, restore=str, dsl="test", n="1"):
    class Given(adapter.Tuner):
        def key(self, inputs):
            inputs.argument("n", n)

    tuner = Given()
    tuner.name, tuner.dsl = name, dsl
    tuner.search, tuner.restore, tuner.untuned = tune, restore, restore
    return adapter.tune(tuner)
