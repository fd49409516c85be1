"""What code does with its names, where that takes a look at each instruction."""

from __future__ import annotations

import dis
from types import CodeType

from kernelcache._inputs.python.bytecode import Chain, Import, nested, parse
from kernelcache._inputs.python.bytecode.opcodes import ATTRIBUTE, EXTENDED, FREE


def assigns(code: CodeType, name: str) -> bool:
    """Whether the code may assign a global or an attribute of this name."""
    return any(
        step.opname in ("STORE_GLOBAL", "STORE_ATTR") and step.argval == name
        for inner in nested(code)
        if name in inner.co_names
        for step in dis.get_instructions(inner)
    )


_import_uses: dict[CodeType, dict[Import, list[Chain]]] = {}


def of_imports(code: CodeType) -> dict[Import, list[Chain]]:
    """For each import statement, the attribute chains taken from the module that it yields."""
    if code not in _import_uses:
        _import_uses[code] = _find_import_uses(code)
    return _import_uses[code]


def _find_import_uses(code: CodeType) -> dict[Import, list[Chain]]:
    bound: list[tuple[Import, Chain, str | None]] = []
    uses: dict[str, dict[Chain, None]] = {}
    for inner in nested(code):
        steps = [step for step in dis.get_instructions(inner) if step.opcode != EXTENDED]
        statement = None
        path: list[str] = []
        for index, step in enumerate(steps):
            variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opname == "IMPORT_NAME":
                level, wanted = steps[index - 2].argval, steps[index - 1].argval
                statement, path = Import(step.argval, level, wanted or ()), []
            elif step.opname == "IMPORT_FROM":
                path.append(step.argval)
            elif statement and step.opname.startswith("STORE_") and (path or not statement.names):
                is_local = step.opname.startswith(("STORE_FAST", "STORE_DEREF"))
                bound.append((statement, tuple(path), variables[0] if is_local else None))
                statement, path = statement if statement.names else None, []
            if "LOAD_FAST" in step.opname or step.opcode in FREE:
                if step.opname.count("LOAD_FAST") == 2:
                    uses.setdefault(variables[0], {})[()] = None
                chain = []
                for later in range(index + 1, len(steps)):
                    if steps[later].opcode not in ATTRIBUTE:
                        break
                    chain.append(steps[later].argval)
                # Closures are built with LOAD_FAST from 3.13 on, which makes this too careful.
                uses.setdefault(variables[-1], {})[tuple(chain)] = None
    found: dict[Import, list[Chain]] = {}
    is_hidden = not parse(code).names.isdisjoint(("eval", "exec", "locals", "vars"))
    for statement, start, variable in bound:
        chains = uses.get(variable, {}) if variable and not is_hidden else {(): None}
        found.setdefault(statement, []).extend(start + chain for chain in chains)
    return found
