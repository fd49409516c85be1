"""What code does with its names, where that takes a look at each instruction."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from kernelcache._inputs.python.bytecode import Chain, Import, nested, opcodes, parse
from kernelcache._inputs.python.bytecode.opcodes import ATTRIBUTE, EXTENDED, FREE


def assigns(code: CodeType, name: str) -> bool:
    """Whether the code may assign a global or an attribute of this name."""
    return any(
        step.opname in ("STORE_GLOBAL", "STORE_ATTR") and step.argval == name
        for inner in nested(code)
        if name in inner.co_names
        for step in dis.get_instructions(inner)
    )


_CHANGE_IN_PLACE = {
    *("append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "add"),
    *("discard", "sort", "reverse", "fill", "set", "appendleft", "popleft", "popitem"),
}


def changed_by(code: CodeType) -> set[str]:
    """The globals, attributes and closure's variables that it assigns or changes in place.

    Nested code is left out, and so is what a constructor assigns to its new object.
    """
    is_constructor = code.co_name in ("__init__", "__post_init__")
    stores = ("STORE_GLOBAL", "DELETE_GLOBAL", *(() if is_constructor else ("STORE_ATTR",)))
    found = {
        step.argval
        for step in dis.get_instructions(code)
        if step.opname in stores
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    }
    steps = _steps(code)
    lines = {step.line for step in steps if step.name in ("STORE_SUBSCR", "DELETE_SUBSCR")}
    for step, key, last in zip(steps, steps[1:], [*steps[2:], *steps[:1]], strict=False):
        chain = step.operand.chain if step.operand else ()
        if chain[1:] and chain[-1] in _CHANGE_IN_PLACE:
            found.add(chain[-2])
        elif chain and step.line in lines and key.operand:
            found.update(chain[-1:] if last.name in _OF_AN_ITEM else ())
    if not {"setattr", "globals", "vars", "__dict__"}.isdisjoint(code.co_names):
        found.update(text for text in code.co_consts if type(text) is str)
    return found


_OF_AN_ITEM = ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY", "DUP_TOP_TWO", "BINARY_SUBSCR")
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


GLOBAL, LOCAL, CONSTANT, COMPUTED = "global", "local", "constant", "computed"


class Operand(NamedTuple):
    """A name with the attributes that follow it, or a constant.

    A COMPUTED one has only attributes, which are read from a value that no name holds.
    """

    scope: str
    chain: Chain = ()
    value: object = None


class Use(NamedTuple):
    """`arguments` is None unless the operand is called at once."""

    line: int
    operand: Operand
    arguments: tuple[Operand, ...] | None
    # The function that it is the first argument of, if that is a plain global such as `getattr`.
    given_to: str


class _Step(NamedTuple):
    """An instruction, or a run of them that loads one operand."""

    line: int
    name: str
    argument: int
    effect: int
    operand: Operand | None
    assigns: str = ""
    is_jump_target: bool = False


_NO_EFFECT = ("EXTENDED_ARG", "NOP", "KW_NAMES", "NOT_TAKEN")
_CALLS = {"PRECALL": 0, "CALL": 0, "CALL_FUNCTION": 0, "CALL_METHOD": 0}
_CALLS |= {"CALL_KW": 1, "CALL_FUNCTION_KW": 1}  # the keywords' names are one more operand


@functools.lru_cache(maxsize=1024)
def _in_code(code: CodeType, _lines: int) -> tuple[Use, ...]:
    steps = _steps(code)
    found = []
    for index, step in enumerate(steps):
        if step.operand is not None and step.operand.scope != CONSTANT:
            before = [each.operand for each in steps[max(index - 2, 0) : index] if each.operand]
            is_given = before and before[-1].scope == GLOBAL and len(before[-1].chain) == 1
            given_to = before[-1].chain[0] if is_given else ""
            found.append(Use(step.line, step.operand, _arguments(steps, index), given_to))
    return tuple(found)


def in_code(code: CodeType) -> tuple[Use, ...]:
    """Each use of a name or an attribute, without those in nested code."""
    return _in_code(code, hash(tuple(code.co_lines())))  # equal code may lie on other lines


@functools.lru_cache(maxsize=1024)
def _imported_in(code: CodeType, _lines: int) -> dict[str, int]:
    found = {}
    for before, each in itertools.pairwise(
        s for s in _steps(code) if s.name not in ("SWAP", "POP_TOP", "ROT_TWO")
    ):
        if before.name in ("IMPORT_NAME", "IMPORT_FROM") and each.assigns:
            found[each.assigns] = each.line
    return found


def imported_in(code: CodeType) -> dict[str, int]:
    """The variables that its imports assign, each with its line."""
    has_imports = opcodes.IMPORT in code.co_code[::2]
    return _imported_in(code, hash(tuple(code.co_lines()))) if has_imports else {}


def compared_by_identity(code: CodeType) -> Iterator[list[Operand]]:
    """The two operands of each `is`, without nested code. `type(x)` is given as `x.__class__`."""
    steps = _steps(code) if opcodes.OP["IS_OP"] in code.co_code[::2] else []
    for index in (index for index, step in enumerate(steps) if step.name == "IS_OP"):
        right, start = _operand_before(steps, index)
        yield [_operand_before(steps, start)[0], right]


def _operand_before(steps: list[_Step], end: int) -> tuple[Operand, int]:
    """What the steps before `end` leave on top of the stack, and their start, or else 0."""
    if not end or steps[end].is_jump_target:
        return Operand(COMPUTED), 0
    if (last := steps[end - 1].operand) and last.scope != COMPUTED:
        return last, end - 1
    names = [step.name for step in steps[:end]]
    start = end - 3 - (names[-2:-1] == ["PRECALL"])
    if start >= 0 and names[-1] in _CALLS and steps[start].operand == Operand(GLOBAL, ("type",)):
        is_plain = not any(step.is_jump_target for step in steps[start + 1 : end])
        if is_plain and steps[start + 1].operand:
            return Operand(COMPUTED, ("__class__",)), start
    return Operand(COMPUTED), 0


def _steps(code: CodeType) -> list[_Step]:
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    steps: list[_Step] = []
    # A frame is read when a line begins, so it does not show what that line has assigned.
    assigned: set[tuple[int, str]] = set()
    targets: set[int] = set()
    for each in dis.get_instructions(code):
        targets.update([len(steps)] if each.is_jump_target else ())
        name, line = each.opname, lines.get(each.offset) or 0
        variables = each.argval if name.count("_FAST") == 2 else (each.argval,)
        if name in _NO_EFFECT:
            continue
        effect = dis.stack_effect(each.opcode, each.arg, jump=False)
        last = steps[-1].operand if steps and not each.is_jump_target else None
        if each.opcode in ATTRIBUTE and last is not None and last.scope != CONSTANT:
            longer = last._replace(chain=(*last.chain, each.argval))
            steps[-1] = steps[-1]._replace(operand=longer, effect=steps[-1].effect + effect)
        elif each.opcode in ATTRIBUTE or name == "LOAD_SUPER_ATTR":
            steps.append(_Step(line, name, 0, effect, Operand(COMPUTED, (each.argval,))))
        elif each.opcode in opcodes.CONSTANT:
            value = opcodes.constant(code, each.opcode, each.arg or 0)
            steps.append(_Step(line, name, 0, 1, Operand(CONSTANT, (), value)))
        elif each.opcode in opcodes.GLOBAL:
            scope = GLOBAL if name != "LOAD_NAME" else LOCAL  # a class's body has its own names
            steps.append(_Step(line, name, 0, effect, _named(scope, line, each.argval, assigned)))
        elif "LOAD_FAST" in name or each.opcode in FREE:
            if name.startswith("STORE_FAST"):
                assigned.add((line, variables[0]))
                steps.append(_Step(line, "STORE_FAST", 0, -1, None, variables[0]))
                variables = variables[1:]
            steps += [_Step(line, name, 0, 1, _named(LOCAL, line, v, assigned)) for v in variables]
        else:
            is_variable = name.startswith(("STORE_FAST", "STORE_DEREF"))
            if is_variable or name in ("STORE_NAME", "STORE_GLOBAL"):
                assigned.update((line, variable) for variable in variables)
            assigns = variables[0] if is_variable else ""
            steps.append(_Step(line, name, each.arg or 0, effect, None, assigns))
    return [s._replace(is_jump_target=True) if n in targets else s for n, s in enumerate(steps)]


def _named(scope: str, line: int, name: str, assigned: set[tuple[int, str]]) -> Operand:
    return Operand(COMPUTED) if (line, name) in assigned else Operand(scope, (name,))


def _arguments(steps: list[_Step], index: int) -> tuple[Operand, ...] | None:
    """Follows the stack above a value until a call takes the value as its function."""
    stack: list[Operand] = []
    for step in itertools.islice(steps, index + 1, None):
        if step.name == "PUSH_NULL" and step is steps[index + 1]:
            continue
        if step.name in _CALLS and step.argument + _CALLS[step.name] == len(stack):
            return tuple(stack[: step.argument])
        size = len(stack) + step.effect
        if size <= 0 or "JUMP" in step.name:
            return None
        is_loaded = step.operand is not None and step.effect == 1 and step.name != "LOAD_METHOD"
        stack = [*stack, *[Operand(COMPUTED)] * step.effect][: size - 1]
        stack.append(step.operand if is_loaded and step.operand else Operand(COMPUTED))
    return None
