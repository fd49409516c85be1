"""Makes a program and the edits to it, from a seed.

A kernel writes one number for each *strand*. A strand is a package of modules, its *layers*:
the innermost holds a number, and each of the others holds the function of the one below.
"""

import random
import re
import sys
from typing import NamedTuple

import routes
from cute_programs import HOST

STRANDS = 4
_MODULES = {*sys.stdlib_module_names, "numpy"} - {"code"}


class Step(NamedTuple):
    """One run of a program. A harmless edit leads to a state that has been compiled."""

    edit: str
    files: dict[str, str]
    variables: dict[str, str]
    between_calls: str
    is_harmless: bool = False
    # Whether the first call is repeated after `between_calls`, when it would hit in memory.
    repeats: bool = False
    folder: str = "project"


class Dealer(random.Random):
    """Deals each table like a shuffled deck, so that a few programs cover many routes."""

    def __init__(self, seed):
        super().__init__(seed)
        self._decks = {}
        # Whether the program that is being dealt may import CuTe DSL.
        self.has_dsl = True

    def deal(self, *tables):
        deck = self._decks.setdefault((self.has_dsl, *map(id, tables)), [])
        if not deck:
            items = [item for table in tables for item in table.items()]
            deck += [item for item in items if self.has_dsl or "cutlass" not in str(item)]
            self.shuffle(deck)
        return deck.pop()


def _with_imports(text):
    used = _MODULES & set(re.findall(r"(?<![\w.])(\w+)\.", text))
    return "".join(f"import {name}\n" for name in sorted(used)) + text + "\n"


class Strand:
    def __init__(self, name, dealer):
        self.name, self.number = name, dealer.choice((2, 3))
        self.is_namespace = dealer.random() < 0.2
        is_hidden = dealer.random() < 0.025
        tables = [routes.HIDDEN] if is_hidden else [routes.HOLDERS, routes.ENCODERS]
        if not is_hidden and dealer.random() < 0.4:
            tables = [routes.OBSERVED, routes.ASKED]
        self.layers = [dealer.deal(*tables)]
        self.layers += [dealer.deal(routes.HOLDERS) for _ in range(dealer.choice((0, 0, 1, 1, 2)))]
        # One for each layer but the first, and one for the module that the kernel imports.
        self.imports = [
            dealer.deal(routes.HIDDEN_IMPORTS)
            if dealer.random() < 0.006
            else dealer.deal(routes.IMPORTS, routes.LOCAL_IMPORTS)
            for _ in self.layers
        ]
        self.modules = [f"{name}.layer{index}" for index in range(len(self.layers) + 1)]
        self.source = dealer.deal(routes.SOURCES)
        # A module that reads a file when a call imports it would leave no shortcut to check.
        has_effects = "file" in self.source[0] or self.layers[0][0] in routes.ASKED
        is_preloaded = dealer.random() < (0.9 if has_effects else 0.4)
        self.preloaded = [dealer.choice(self.modules[:-1]), self.modules[0]] * is_preloaded

    def __str__(self):
        steps = zip(self.layers, self.imports, strict=True)
        path = [self.source[0], *(name for pair in steps for name, _ in pair)]
        return f"{self.name}: {' > '.join(path)}"

    def _named(self, text, layer=0):
        """Each layer has its own names on the modules that all share."""
        return text.replace("_~", f"_~{layer or ''}").replace("~", self.name)

    def files(self):
        found = {} if self.is_namespace else {"__init__.py": ""}
        held = self.source[1].replace("%", str(self.number))
        start = "import settings" * ("settings" in held)
        for index, (_, route) in enumerate([*self.layers, ("", routes.Route("", "below"))]):
            if index:
                held, below = "below", f"layer{index - 1}"
                start = self.imports[index - 1][1].replace("$", f"~.{below}").replace("%", below)
                if "through_" in start:
                    found["empty.py"] = ""
                    lacking = "" if self.modules[index - 1] in self.preloaded else f", ~.{below}"
                    found[f"through_{below}.py"] = (
                        f"import ~.empty{lacking}\ndef get(): return ~.{below}.get()"
                    )
            own = f"{route.setup}\ndef get(): return ({route.read}){'()' * bool(index)}"
            for path, text in ((f"layer{index}.py", own), *route.files):
                is_module = path.endswith(".py") and path != "gen.py"
                whole = f"{start * is_module}\n{text}"
                found[path] = self._named(whole.replace("$", held), index)
        return {
            f"{self.name}/{path}": _with_imports(self._named(text)) for path, text in found.items()
        } | {f"{self.name}.txt": str(self.number)}

    def change(self, dealer):
        """A name for it, and a script that makes the strand give another number."""
        # A hit imports nothing, and a module imported after the change would copy the new value.
        script = f"import importlib, {', '.join(self.modules)}\n"
        changeable = [index for index, (_, route) in enumerate(self.layers) if route.change]
        if changeable and dealer.random() < 0.9:
            index = dealer.choice(changeable)
            name, route = self.layers[index]
            text = route.change.replace("$", "(lambda: 7)" if index else str(5 - self.number))
            return name, f"{script}exec({self._named(text, index)!r}, vars({self.modules[index]}))"
        script += f"open({self.modules[0]}.__file__, 'a').write('def get(): return 8')\n"
        return "reload", f"{script}importlib.reload({self.modules[0]})"

    def is_seen_in_memory(self):
        """Whether a memory hit can see a change in any of its layers."""
        names = {name for name, _ in self.layers}
        is_followed = all(name not in routes.HIDDEN_IMPORTS for name, _ in self.imports)
        return is_followed and names.isdisjoint(routes.UNSEEN_IN_MEMORY)


class Program:
    def __init__(self, dealer, has_dsl=True):
        self.has_dsl = dealer.has_dsl = has_dsl
        self.way, self._way = dealer.deal(routes.WAYS if has_dsl else routes.PLAIN_WAYS)
        self.strands = [Strand(f"strand{index}", dealer) for index in range(STRANDS)]
        self.steps = [self._step("first run")]
        for strand in self.strands:
            name, script = strand.change(dealer)
            step = self._step(f"{strand.name}: {name} between calls", script)
            self.steps.append(step._replace(repeats=not has_dsl and strand.is_seen_in_memory()))
        self.steps.append(self._harmless(dealer))
        for strand in dealer.sample(self.strands, STRANDS):
            strand.number = 5 - strand.number
            edit = f"{strand.name}: {strand.source[0]} edited"
            self.steps.append(self._step(edit, "pass" if dealer.random() < 0.25 else ""))

    def _step(self, edit, between_calls="pass"):
        strands = self.strands
        preloaded = [module for strand in strands for module in strand.preloaded]
        kernels = (routes.KERNELS if self.has_dsl else routes.PLAIN_KERNELS).format(
            imports="\n".join(f"import {strand.modules[-1]}" for strand in strands),
            values=f"({', '.join(f'float({strand.modules[-1]}.get())' for strand in strands)})",
        )
        main = routes.MAIN.format(
            preload="\n".join(f"import {module}" for module in preloaded),
            way=_with_imports(self._way),
            size=STRANDS + 1,
        )
        files = {"host.py": HOST, "kernels.py": _with_imports(kernels), "main.py": main}
        variables = {}
        files["settings.py"] = ""
        for strand in strands:
            files |= strand.files()
            if "settings" in strand.source[0]:
                files["settings.py"] += f"{strand.name} = {strand.number}\n"
            if "variable" in strand.source[0]:
                variables[f"SET_{strand.name}"] = str(strand.number)
        return Step(edit, files, variables, between_calls)

    def _harmless(self, dealer):
        # With no IR to hit, a second call may miss once more if the first has imported modules.
        step = self._step("comments, a new file and a move", "pass" if self.has_dsl else "")
        files = {
            path: "# A comment.\n" + "\n" * dealer.randrange(9) + text
            for path, text in step.files.items()
            # A child's script counts by all its content.
            if path.endswith(".py") and dealer.random() < 0.5 and "gen.py" not in path
        }
        files["unused.py"] = "N = 1\n"
        # Nothing tells what a Python child makes of the project's path.
        folder = step.folder if any("gen.py" in path for path in step.files) else "moved"
        return step._replace(files=step.files | files, is_harmless=True, folder=folder)
