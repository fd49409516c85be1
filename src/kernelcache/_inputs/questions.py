"""Questions about the host and the process. An entry keeps each answer that its trace was given.

A manifest names a question, so only what is listed here can be asked on an entry's behalf.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from kernelcache._host import ranks
from kernelcache._model.key import digest

# Each is called with no arguments, or read if it is no function.
_PLAIN = {
    "os": "getcwd getcwdb cpu_count process_cpu_count uname getuid geteuid getgid getegid getlogin",
    "sys": "path flags getrecursionlimit get_int_max_str_digits getfilesystemencoding",
    "platform": "node platform processor release uname version libc_ver architecture",
    "socket": "gethostname",
    "getpass": "getuser",
    "locale": "getlocale getpreferredencoding getencoding",
    "tempfile": "gettempdir",
    "multiprocessing": "cpu_count",
    "torch.compiler": "is_compiling is_dynamo_compiling is_exporting",
    "jax": "process_index process_count device_count local_device_count default_backend",
}


def _decimal(decimal: Any) -> object:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax, context.capitals


def _dialects(csv: Any) -> object:
    found = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    fields = [name for name in dir(found.get("excel")) if name[0] != "_"]
    return [(name, *(getattr(one, field) for field in fields)) for name, one in found.items()]


def _device(torch: Any) -> object:
    """Asking torch would start CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _umask(os: Any) -> object:
    """`os.umask` tells it only by setting another."""
    with open("/proc/self/status") as status:
        return [line.split()[1] for line in status if line.startswith("Umask:")]


# A question's name -> the module that answers it, and how.
_OTHERS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "os.sched_getaffinity": ("os", lambda os: sorted(os.sched_getaffinity(0))),
    "os.umask": ("os", _umask),
    "os.isatty": ("os", lambda os: [os.isatty(stream) for stream in range(3)]),
    "os.path.expanduser": ("os.path", lambda path: path.expanduser("~")),
    "hash": ("os", lambda os: os.environ.get("PYTHONHASHSEED", "random")),
    "time.tzname": ("time", lambda time: (time.tzname, time.timezone, time.altzone)),
    "csv.list_dialects": ("csv", _dialects),
    "xml.etree.ElementTree.register_namespace": (
        "xml.etree.ElementTree",
        lambda t: t._namespace_map,
    ),
    "decimal.getcontext": ("decimal", _decimal),
    "sysconfig.get_config_vars": ("sysconfig", lambda s: (s.get_paths(), s.get_config_vars())),
    "torch.cuda.current_device": ("torch", _device),
    "several ranks": ("os", lambda _: ranks.has_several_ranks()),
}
PLAIN = {f"{module}.{name}" for module, names in _PLAIN.items() for name in names.split()}


def answer(question: str) -> str:
    """Empty if torch or JAX is asked and has not been imported. Long text becomes a digest."""
    home, _, name = question.rpartition(".")
    home, ask = (home, None) if question in PLAIN else _OTHERS[question]
    is_standard = home.partition(".")[0] in sys.stdlib_module_names
    module = importlib.import_module(home) if is_standard else sys.modules.get(home)
    if module is None:
        return ""
    found = getattr(module, name) if ask is None else ask(module)
    text = repr(found() if callable(found) else found)
    return text if len(text) <= 60 else digest(text)[:32]
