"""Puts routes together into a program, which compares its compiled function with eager mode."""

import dataclasses

from routes import HEAD, ON_NUMBERS, ROUTES

# How the total is reached. Each defines `step`, and may change how `compared` calls it.
FRAMES = {
    # The total becomes a constant in the new bytecode. That needs no Inductor, and is quick.
    "no graph": """
def step(x):
    return x, len("a" * (TOTAL))
OPTIONS = {"fullgraph": True}
""",
    "function": """
def step(x):
    return x * (TOTAL)
""",
    "module": """
class Inner(nn.Module):
    def forward(self, x):
        return x * (TOTAL)
step = nn.Sequential(Inner(), nn.Flatten(0))
""",
    "closure": """
def make(scale):
    def step(x):
        return x * (TOTAL + scale)
    return step
step = make(0)
""",
    "after a graph break": """
def step(x):
    x = x.clone()
    torch._dynamo.graph_break()
    return x * (TOTAL)
""",
    "before a graph break in a helper": """
def helper(x):
    with torch.no_grad():
        y = x * (TOTAL)
        torch._dynamo.graph_break()
        return (lambda: y.clone())()
def step(x):
    return helper(x)
""",
    "training": """
def step(x):
    return x * (TOTAL)
TRAINING = True
""",
    "recompile with dynamic shapes": """
def step(x):
    return x * (TOTAL)
ROWS = 2, 3, 5
""",
}
_COMPARISON = """
def results(function):
    found = []
    for rows in ROWS:
        x = (torch.arange(rows * 2.0, dtype=torch.float32) - 1).view(rows, 2).clone()
        y = function(x.requires_grad_(TRAINING))
        y = y[0] * y[1] if type(y) is tuple else y
        found += [y, *(torch.autograd.grad(y.sum(), x) if TRAINING else ())]
    return [[round(value, 3) for value in tensor.flatten().tolist()] for tensor in found]

RESULT = results(torch.compile(step, **OPTIONS)), results(step)
"""


@dataclasses.dataclass
class Program:
    """`apart` says for each route whether it lies in a module of its own.

    Programs that share a process differ in `slot`, which keeps their names apart.
    """

    name: str
    frame: str
    routes: list[str]
    values: list[int]
    apart: list[bool]
    slot: int = 0

    def files(self):
        files, main, terms = {}, HEAD + "ROWS, TRAINING, OPTIONS = (2,), False, {}\n", []
        for number, route in enumerate(self.routes):
            index = self.slot * 10 + number
            definitions, expression = (
                text.replace("$", f"_{index}").replace("?", str(self.values[number]))
                for text in ROUTES[route]
            )
            if self.apart[number]:
                term = f"\ndef term(x): return {expression}\n"
                files[f"part{index}.py"] = HEAD + definitions + term
                main += f"import part{index}\n"
                terms.append(f"part{index}.term(x)")
            else:
                main += definitions + "\n"
                terms.append(f"({expression})")
        total = " + ".join(terms)
        if self.frame != "no graph" and ON_NUMBERS.keys() >= set(self.routes):
            total = f"({total}) % 7"  # so that the few graphs are soon all in the cache
        frame = FRAMES[self.frame].replace("TOTAL", f"2 + {total}")
        return files | {"main.py": main + frame + _COMPARISON}
