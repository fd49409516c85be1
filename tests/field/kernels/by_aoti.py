import threading

import cfg
import graph_probe
import mathlib
import torch

graph_probe.count_aoti()
_lock = threading.Lock()  # torch exports in one thread at a time
# Most of a compile is that of the C++ wrapper.
_QUICK = {"aot_inductor.compile_wrapper_opt_level": "O0"}


def make(captured):
    def build(k=1):
        number = mathlib.scaled(k) * cfg.N * captured

        class Fill(torch.nn.Module):
            def forward(self, x):
                return torch.addmm(x, x, x[:2], beta=0, alpha=number)

        x = torch.ones(mathlib.scaled(k), 2)
        with _lock:
            module = torch.export.export(Fill(), (x,)).module()
            library = torch._inductor.aot_compile(module, (x,), options=dict(_QUICK))
            return torch._export.aot_load(library, "cpu")(x)

    return build


def run(result):
    return int(result[0, 0]) // 2
