import cfg
import mathlib
import probe

import kernelcache


def make(captured):
    @kernelcache.jit_cache
    def build(k=1):
        probe.compiled()
        return b"%d" % (mathlib.scaled(k) * cfg.N * captured)

    return build


run = int
