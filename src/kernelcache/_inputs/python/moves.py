"""Tells whether a result can depend on where the project lies.

Keys leave out the project's folder, so that a checkout can move. That is right while code only
builds paths from it, opens them or gives them to programs. So each such path is followed through
the source, by the names that it is stored under. Any use that is not listed here, such as `len` or
`.name`, ties the result to the folder.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable
from typing import Any

from kernelcache._host import environment
from kernelcache._inputs import syntax
from kernelcache._inputs.files import roots
from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.scan import Scan


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Names that hold a path, and functions that make one from none.
_OF_MODULES = _words("""
    __file__ __path__ __cached__ __loader__ co_filename origin submodule_search_locations
""")
_FIND_MODULES = _words("""
    getfile getsourcefile getabsfile getframeinfo files format_exception
""")
_MAKE_ABSOLUTE = _words("abspath realpath relpath resolve absolute")
_SOURCES = _OF_MODULES | _FIND_MODULES | _MAKE_ABSOLUTE | {"argv"}
# Their result holds the whole path again.
_PASS_ON = _MAKE_ABSOLUTE | _words("""
    str fspath fsencode fsdecode quote Path PurePath PosixPath join joinpath dirname normpath
    expanduser glob iglob list tuple dict sorted copy copy2 copyfile mkdtemp TemporaryDirectory
    FileSystemLoader c_char_p which
""")
# The same, as attributes of a path or of a table of paths.
_PARTS = _words("""
    resolve absolute expanduser encode decode as_posix joinpath parent parents with_name with_suffix
    with_stem glob rglob iterdir get values copy
""")
_LIST = _words("glob iglob rglob iterdir values parents split")
_UP = _words("parent parents dirname")
# With these, an open file, a library or a process tells its path again.
_OF_HANDLES = _words("name _name args cmd")
# Their result follows from what lies at the path, which is observed.
_OPEN = _words("""
    open read_text read_bytes exists isfile isdir is_file is_dir listdir stat getsize getmtime
    access mkdir makedirs touch unlink remove rmtree chdir symlink load loadtxt fromfile safe_open
    CDLL run call check_call check_output getoutput Popen system popen depends_on isinstance
    TemporaryFile NamedTemporaryFile print debug info warning warn error
""")
_WRITE = _words("write_text write_bytes")  # of a path, but not with one as the content
_ADD = _words("append extend insert")
_HOLD = (
    *(ast.JoinedStr, ast.List, ast.Tuple, ast.Dict, ast.Starred, ast.keyword, ast.BoolOp),
    *(ast.ListComp, ast.GeneratorExp),
)
_DROP = (ast.Expr, ast.If, ast.While, ast.Assert, ast.UnaryOp)


class _Tied(Exception):
    pass


class _Code:
    """A function, or a module that counts by its file. `paths` are its variables that hold one."""

    def __init__(self, parsed: bytecode.Parsed, namespace: dict[str, Any]) -> None:
        self.parsed, self.namespace, self.code = parsed, namespace, parsed.code
        self.is_projects = internals.is_projects(namespace)
        self.paths: set[str] = set()

    def names(self, words: set[str]) -> bool:
        variables = (*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars)
        return not (words.isdisjoint(self.parsed.names) and words.isdisjoint(variables))

    def word(self, node: ast.AST) -> str:
        """What it is called. A function may have been imported under another name."""
        if isinstance(node, ast.Name):
            value = self.namespace.get(node.id)
            is_function = type(value).__name__ in ("function", "builtin_function_or_method")
            return str(getattr(value, "__name__", "")) if is_function else node.id
        return node.attr if isinstance(node, ast.Attribute) else ""


def folders(scan: Scan, arguments: Iterable[str], read: Iterable[str]) -> tuple[set[str], bool]:
    """The folders that the scanned code can learn, and whether it may compute with their names.

    `arguments` are the parameters that hold such a path, and `read` the paths that the call read.
    """
    flow = _Flow(scan)
    try:
        flow.start([*scan.path_names, *arguments])
        flow.follow()
    except Exception:  # also where there is no source to read
        return flow.folders, True
    # A manifest finds a path again only inside the project. Code may have climbed out of it.
    project = roots.of_project(scan.modules)
    outside = [path for path in read if not roots.holding(path, project)] if flow.climbs else []
    tops = {folder.split("/")[1] for folder in flow.folders if "-packages" not in folder}
    return flow.folders, any(path.split("/")[1] in tops for path in outside)


class _Flow:
    def __init__(self, scan: Scan) -> None:
        self._names, self.folders = scan.names, set(scan.folders)
        self._codes = [_Code(each.parsed, each.namespace) for each in scan.definitions]
        for name, parsed in scan.unimported_code.items():
            self._codes.append(_Code(parsed, {"__name__": name, "__file__": scan.unimported[name]}))
        # The globals and attributes that hold a path, and the functions that return one.
        self._shared: set[str] = set()
        self._returning: set[str] = set()
        self._seen: set[ast.AST] = set()
        self.climbs = any(".." in text.split("/") for text in scan.strings)
        for code in self._codes:
            named = code.parsed.names & _SOURCES if code.is_projects else set()
            if named - _MAKE_ABSOLUTE and isinstance(path := code.namespace.get("__file__"), str):
                self.folders.add(os.path.dirname(os.path.abspath(path)))
        if not scan.names.isdisjoint(_MAKE_ABSOLUTE):
            self.folders.add(environment.working_folder())

    def start(self, bindings: list[str]) -> None:
        for binding in bindings:
            *_, owner, word = ["", *(part.partition("#")[0] for part in binding.split("."))]
            if word in ("__defaults__", "__kwdefaults__"):
                for code in self._named(owner):
                    code.paths.update(code.code.co_varnames)
            elif word == "cache":  # of a memo
                self._returning.add(owner)
            elif not word.isidentifier():
                raise _Tied
            self._shared.add(word)

    def follow(self) -> None:
        size = -1
        while size < (size := self._size()):
            words = self._shared | self._returning
            for code in self._codes:
                has_source = code.is_projects and not _SOURCES.isdisjoint(code.parsed.names)
                if has_source or code.paths or (words and code.names(words)):
                    for node in syntax.nodes_in(code.code):
                        if self._is_path(code, node):
                            self._use(code, node)

    def _size(self) -> int:
        return sum(map(len, (self._shared, self._returning, *(c.paths for c in self._codes))))

    def _named(self, name: str) -> list[_Code]:
        return [code for code in self._codes if code.code.co_name == name]

    def _is_path(self, code: _Code, node: Any) -> bool:
        if isinstance(node, ast.Call):
            word = code.word(node.func)
            is_source = code.is_projects and word in _FIND_MODULES | _MAKE_ABSOLUTE
            return is_source or word in self._returning
        if not isinstance(getattr(node, "ctx", None), ast.Load):
            return False
        if isinstance(node, ast.Subscript):
            return code.word(node.value) == "argv" and getattr(node.slice, "value", None) == 0
        if isinstance(node, ast.Name):
            return node.id in code.paths or self._is_shared(code, node.id)
        if not isinstance(node, ast.Attribute) or code.word(node.value) in ("os", "sys"):
            return False
        is_property = node.attr in self._returning and not syntax.is_called(node)
        return is_property or self._is_shared(code, node.attr)

    def _is_shared(self, code: _Code, word: str) -> bool:
        return word in self._shared or (code.is_projects and word in _OF_MODULES)

    def _use(self, code: _Code, node: Any) -> None:
        """Goes outward from a path for as long as the expression's value holds it."""
        if any(isinstance(each, ast.Raise) for each in syntax.above(node)):
            return
        while node is not None:
            node = self._step(code, node, node.parent)

    def _step(self, code: _Code, node: Any, outer: Any) -> Any:
        """Returns the node that holds the path next, or None."""
        if isinstance(outer, _DROP) or node is getattr(outer, "test", None):
            return None
        if _takes_apart(outer, node) and not _is_list(code, node):
            raise _Tied
        if isinstance(outer, (*_HOLD, ast.IfExp)) or _keeps_whole(outer, node):
            return outer
        if isinstance(outer, ast.Attribute):
            self._note_step(code, outer.attr, node)
            if outer.attr in _OPEN | _WRITE | _ADD:
                if syntax.is_called(outer):
                    self._opened(code, vars(outer)["parent"])
                return None
            is_called = syntax.is_called(outer)
            is_command = outer.attr == "split" and is_called and not vars(outer)["parent"].args
            if outer.attr in _PARTS or is_command:
                return vars(outer)["parent"] if is_called else outer
        elif isinstance(outer, ast.Call) and node is not outer.func:
            return self._given(code, node, outer)
        elif isinstance(outer, ast.Compare):
            if all(isinstance(op, ast.Is | ast.IsNot) for op in outer.ops):
                return None
        elif isinstance(outer, ast.Return):
            name = getattr(
                next(f for f in syntax.above(outer) if isinstance(f, syntax.Function)), "name", ""
            )
            if name in self._names:
                self._returning.add(name)
                return None
        elif targets := _targets(outer):
            for target in targets:
                self._store(code, target)
            return outer if isinstance(outer, ast.NamedExpr) else None
        raise _Tied

    def _given(self, code: _Code, node: Any, call: ast.Call) -> ast.Call | None:
        word = code.word(call.func)
        callees = self._named(word) if word.isidentifier() else []
        for callee in callees:
            callee.paths.update(_parameters(callee.code, call, node))
        if word in _ADD and isinstance(call.func, ast.Attribute):
            self._store(code, call.func.value)
        elif word in _PASS_ON or ast.unparse(call.func) == "shlex.split" or _is_template(call.func):
            self._note_step(code, word, node)
            is_split = word in ("list", "tuple", "sorted") or (word, len(call.args)) == ("join", 1)
            if is_split and not _is_list(code, node):
                raise _Tied
            return call
        elif not callees and (word not in _OPEN or _is_content(call, node)):
            raise _Tied
        elif not callees:
            self._opened(code, call)
        return None

    def _note_step(self, code: _Code, word: str, node: Any) -> None:
        """One step up from a module's own file stays inside the project."""
        if word in _UP:
            inside = {code.word(each) for each in ast.walk(node)}
            self.climbs |= word == "parents" or "__file__" not in inside or bool(inside & _UP)

    def _opened(self, code: _Code, call: Any) -> None:
        """Follows the path into the call's result, and into the error that it may raise."""
        variables = {getattr(target, "id", "") for target in _targets(call.parent)}
        for each in syntax.nodes_in(code.code):
            if isinstance(each, ast.Attribute) and each.attr in _OF_HANDLES:
                is_its = each.value is call or getattr(each.value, "id", None) in variables
                # A temporary file's name is random anyway.
                if is_its and "Temporary" not in code.word(call.func) and each not in self._seen:
                    self._seen.add(each)
                    self._use(code, each)
        for block in syntax.above(call):
            code.paths.update(one.name for one in getattr(block, "handlers", ()) if one.name)

    def _store(self, code: _Code, target: Any) -> None:
        if isinstance(target, ast.Name):
            inner = bytecode.nested(code.code)
            is_own = any(target.id in each.co_varnames + each.co_cellvars for each in inner)
            (code.paths if is_own else self._shared).add(target.id)
        elif isinstance(target, ast.Attribute):
            self._shared.add(target.attr)
        elif isinstance(target, ast.Subscript | ast.Starred):
            self._store(code, target.value)
        elif isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self._store(code, each)
        else:
            raise _Tied


def _keeps_whole(outer: Any, node: Any) -> bool:
    if isinstance(outer, ast.Subscript):  # an index could take a string apart
        is_key = isinstance(getattr(outer.slice, "value", None), str)
        return node is outer.value and (is_key or getattr(node, "attr", "") == "parents")
    if isinstance(outer, ast.FormattedValue):
        return outer.format_spec is None
    if isinstance(outer, ast.BinOp) and isinstance(outer.op, ast.Mod):
        text = getattr(outer.left, "value", None)
        return isinstance(text, str) and not re.search(r"%(\(\w+\))?[^sdr%(]", text)
    return isinstance(outer, ast.BinOp) and isinstance(outer.op, ast.Add | ast.Div)


def _is_template(function: Any) -> bool:
    """`"-I{}".format`, with no width, index or attribute in its fields."""
    text = getattr(getattr(function, "value", None), "value", None)
    is_format = getattr(function, "attr", "") == "format" and isinstance(text, str)
    return is_format and not re.search(r"\{\w*[:.[]", str(text))


def _is_content(call: Any, node: Any) -> bool:
    """Whether the call puts the path into a file or a pipe."""
    streams = [ast.unparse(one.value) for one in call.keywords if one.arg == "file"]
    return getattr(node, "arg", "") == "input" or not set(streams) <= {"sys.stderr", "sys.stdout"}


def _takes_apart(outer: Any, node: Any) -> bool:
    """It would get a string's characters. A path as a dict's key can be looked up."""
    is_unpacked = any(isinstance(each, ast.Tuple | ast.List) for each in _targets(outer))
    if isinstance(outer, ast.Dict):
        return node in outer.keys
    return is_unpacked or isinstance(outer, ast.Starred) or node is getattr(outer, "iter", None)


def _is_list(code: _Code, node: Any, depth: int = 3) -> bool:
    """Whether it surely holds paths, and is not one."""
    if isinstance(node, ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.GeneratorExp):
        return True
    if isinstance(node, ast.BinOp):
        return any(_is_list(code, each, depth) for each in (node.left, node.right))
    if isinstance(node, ast.Call):
        return code.word(node.func) in {*_LIST, "list", "tuple", "sorted"}
    if not isinstance(node, ast.Name) or not depth:
        return code.word(node) in _LIST
    if node.id not in code.paths:
        return isinstance(code.namespace.get(node.id), list | tuple | dict)
    assigning = (one for one in syntax.nodes_in(code.code) if isinstance(one, ast.Assign))
    values = [one.value for one in assigning if code.word(one.targets[0]) == node.id]
    return bool(values) and all(_is_list(code, value, depth - 1) for value in values)


def _targets(node: Any) -> list[Any]:
    """Of an assignment, a loop or a `with`."""
    single = getattr(node, "target", None) or getattr(node, "optional_vars", None)
    return [single] if single else getattr(node, "targets", [])


def _parameters(callee: Any, call: ast.Call, node: Any) -> Iterable[str]:
    """Those that may get this argument."""
    named = callee.co_varnames[: callee.co_argcount + callee.co_kwonlyargcount]
    if isinstance(node, ast.keyword):
        return [node.arg] if node.arg and node.arg in named else callee.co_varnames
    place = call.args.index(node) + (named[:1] in (("self",), ("cls",)))
    is_plain = not any(isinstance(each, ast.Starred) for each in call.args)
    return [named[place]] if is_plain and place < callee.co_argcount else callee.co_varnames
