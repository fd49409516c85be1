"""What only reflection can read. It counts if some reached code names a way to read it."""

from __future__ import annotations

import copyreg
import dataclasses
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.scan import Scan, chains, definitions
from kernelcache._model.key import digest

# Common strings, and attributes of `sys` that hold paths.
_PATHS = {"argv", "executable", "prefix"}
# What a function's digest has of its code, and its file, which `moves` follows.
_OF_A_DIGEST = """
    co_code co_consts co_names co_varnames co_freevars co_cellvars co_name co_qualname co_argcount
    co_posonlyargcount co_kwonlyargcount co_flags co_exceptiontable co_nlocals co_stacksize
    co_filename
"""
_READ_LINES = {name for name in dir(CodeType) if name[:3] == "co_"} - {*_OF_A_DIGEST.split()}
_READ_LINES |= {"f_lineno", "tb_lineno", "__firstlineno__", "getframeinfo", "format_exception"}
_READ_LINES |= {"dis", "marshal"}


def _annotations(scan: Scan, label: str, function: FunctionType) -> None:
    if "_decorator_location" not in vars(function):  # a DSL's function has had its turn
        annotations = definitions.annotations_of(scan, function)
        definitions.add_annotations(scan, label, annotations, function.__globals__)


def _shown_annotations(scan: Scan, label: str, function: FunctionType) -> None:
    """A signature's text has them. Most of an installed module's follow from its file."""
    is_fixed = "<locals>" not in function.__qualname__
    if not is_fixed or internals.is_projects(function.__globals__):
        _annotations(scan, label, function)


def _signature(scan: Scan, label: str, function: FunctionType) -> None:
    # A DSL states the signatures of its own functions when it traces them.
    if "__signature__" in vars(function) and "_decorator_location" not in vars(function):
        scan.bind(f"{label}.__signature__", vars(function)["__signature__"], "code")


def _function_doc(scan: Scan, label: str, function: FunctionType) -> None:
    scan.bind(f"{label}.__doc__", scan.guards.attribute(function, "__doc__"), "code")


def _globals(scan: Scan, label: str, function: FunctionType) -> None:
    chains.from_all(scan, function.__globals__)


def _class_doc(scan: Scan, label: str, cls: type) -> None:
    if not dataclasses.is_dataclass(cls):  # whose generated text may hold addresses
        scan.bind(f"{label}.__doc__", vars(cls).get("__doc__"), "code")


def _order(scan: Scan, label: str, cls: type) -> None:
    if cls.__module__ == "__main__":
        scan.note(
            f"code {label}.__dict__", digest(str([n for n in vars(cls) if str(n)[:2] != "__"]))
        )


def _bases(scan: Scan, label: str, cls: type) -> None:
    scan.bind(f"{label}.__orig_bases__", vars(cls).get("__orig_bases__"), "code")


def _subclasses(scan: Scan, label: str, cls: type) -> None:
    scan.bind(f"{label}.__subclasses__", scan.guards.ask(internals.subclasses, cls), "code")


def _reducer(scan: Scan, label: str, cls: Any) -> None:
    if scan.first_time(copyreg):
        module = scan.guards.once(internals.loaded, "copyreg")
        scan.guards.mapping(scan.guards.fixed(module, "dispatch_table"))
    if reducer := copyreg.dispatch_table.get(cls):
        scan.bind(f"{label}.__reduce__", reducer, "code")


_ANNOTATIONS = ("__annotations__", "get_type_hints", "get_annotations")
_DOC = ("__doc__", "getdoc")
# What it applies to, the names by which code reads it, and how to count it.
_ASPECTS: tuple[tuple[type, tuple[str, ...], Callable[[Scan, str, Any], None]], ...] = (
    (FunctionType, (*_ANNOTATIONS, "annotation", "return_annotation"), _annotations),
    (FunctionType, ("signature", "getfullargspec", "from_callable"), _shown_annotations),
    (FunctionType, ("signature", "__signature__"), _signature),
    (FunctionType, _DOC, _function_doc),
    (FunctionType, ("__globals__",), _globals),
    (type, _DOC, _class_doc),
    (type, ("vars", "__dict__"), _order),
    (type, ("__orig_bases__", "get_original_bases"), _bases),
    (type, ("__subclasses__",), _subclasses),
    (type, ("copy", "deepcopy", "dumps"), _reducer),
)


def add_lines(scan: Scan) -> None:
    """Code counts without its line numbers, unless the call can read them."""
    if scan.names.isdisjoint(_READ_LINES):
        return
    held = (one for one in scan.objects() if type(one) is CodeType)
    codes = (*scan.codes, *held, *(parsed.code for parsed in scan.unimported_code.values()))
    every = [inner for code in codes for inner in bytecode.nested(code)]
    lines = [(one.co_firstlineno, one.co_linetable) for one in every]
    classes = [one for _, one in scan.labelled() if isinstance(one, type)]
    starts = [vars(cls).get("__firstlineno__") for cls in classes]
    scan.inputs["code line numbers"] = digest(repr((lines, starts)))


def add_new(scan: Scan) -> bool:
    """Returns whether there was anything new to look at."""
    labelled, added = scan.labelled(), False
    for index, (kind, readers, count) in enumerate(_ASPECTS):
        if not scan.names.isdisjoint(readers):
            new, scan.reflected[index] = labelled[scan.reflected.get(index, 0) :], len(labelled)
            for label, thing in new:
                if issubclass(type(thing), kind):
                    count(scan, label, thing)
                    added = True
    for readers, name in ((_ANNOTATIONS, "__annotations__"), (_DOC, "__doc__")):
        for namespace in [] if scan.names.isdisjoint(readers) else [*scan.whole_modules]:
            if scan.first_time(id(namespace), name, "of a module"):
                chains.from_globals(scan, namespace, (name,))
                added = True
    for readers, name, read in list(scan.if_named):
        if not scan.names.isdisjoint(readers) and scan.first_time(name, readers):
            scan.bind(name, scan.guards.probe(read))
    for module in list(scan.standard_modules):  # as in getattr(sys, "flag", None)
        if scan.first_time(id(module), "size"):
            scan.guards.ask(internals.size_of, module)
            scan.guards.once(internals.names_in, module)
        for name in sorted((scan.strings & vars(module).keys()) - _PATHS):
            if not name.startswith("__") and scan.first_time(id(module), name, "getattr"):
                chains.from_module(scan, module, (name,))
                added = True
    return added
