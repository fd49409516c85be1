import cfg
import in_c
import mathlib
from nvrtc_probe import counted_core

core = counted_core()


def make(captured):
    def build(k=1):
        macro = ("N", str(mathlib.scaled(k) * cfg.N * captured))
        options = core.ProgramOptions(arch=f"sm_{in_c.arch()}", define_macro=macro)
        return core.Program(in_c.ON_GPU, "c++", options).compile("cubin").code

    return build


run = in_c.stored_in_cubin
