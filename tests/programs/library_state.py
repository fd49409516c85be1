"""Follows every function that is listed as pure, and reports the state that its code names."""

import contextlib
import functools
import importlib
import re
import sys
import types

import probe

from kernelcache._inputs.python import in_libraries
from kernelcache._inputs.python.known import names
from kernelcache._inputs.python.scan import library_patches, library_state

CHANGES = r"(\[.*\] *[+|]?= |\.(append|add|update|pop|setdefault|clear|remove|insert|extend)\()"
SETTER = re.compile(r"(register|unregister|set|add)(_\w+|[A-Z]\w+)?")
LAZY = ("xml.etree.ElementTree", "html.parser", "concurrent.futures.thread")


def listed():
    """Each listed module with its listed names."""
    for table in (names.PURE, names.WITH_MODES, *names.QUESTIONS.values()):
        for name, text in table.items():
            top, words = name.partition(".")[0], text.split()
            if top in sys.stdlib_module_names or top in sys.argv[1:]:
                with contextlib.suppress(ImportError):
                    yield importlib.import_module(name), words


@functools.lru_cache(1)
def functions_in(source):
    return [body for _, body in re.findall(r"(?m)^( *)def .*\n((?:\1[ )].*\n|\n)+)", source)]


def is_changed(name, source):
    """By a function of the library."""
    pattern = rf"global .*\b{name}\b|\b{name}{CHANGES}"
    return any(name in body and re.search(pattern, body) for body in functions_in(source))


used, setters = library_patches._Used(()), []
for name in LAZY:
    importlib.import_module(name)
for module, words in list(listed()):
    inside = (one for name, one in sys.modules.items() if name.startswith(f"{module.__name__}."))
    for one in [module, *(inside if "*" in words else ())]:
        public = {
            n for n, v in vars(one).items() if n[0] != "_" and type(v) is not types.ModuleType
        }
        used.read(
            {n for n in (public if "*" in words else words) if f"-{n}" not in words}, vars(one)
        )
        if one is module and "*" in words:
            setters += [f"{one.__name__}.{name}" for name in public if SETTER.fullmatch(name)]
while used.pending or used._methods:
    used._words.update(word for word, _ in used._methods)
    used.pending.append(None)
    used.follow()

places = used.places()
counted = sorted(set(library_state.places_in(places)))
changed = [
    f"{owner}.{name}".replace(":", ".")
    for owner, module, _, [(name, value)] in in_libraries.members(counted)
    # A class's constant is a default, which a subclass or an instance replaces.
    if (":" not in owner or isinstance(value, dict | list | set))
    and not callable(value)
    and is_changed(name, in_libraries.source_of(module))
]
registries = list(filter(library_state.is_registry, counted))
texts = dict(in_libraries.state_at(" ".join(one for one in counted if one not in registries))[0])
texts |= in_libraries.state_at(" ".join(registries), "builtins")[0]
probe.report({"texts": texts, "changed": changed, "setters": sorted(setters)})
