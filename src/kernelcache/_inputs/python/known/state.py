"""The state of pure libraries that does not count by its whole value, each with the reason.

Every other table, constant and object that their code names is an input. A pattern matches
`module.name` or `module.Class.name`.
"""

NO_INPUT = {
    "a cache, or a value that is made on first use": """
        re._cache* ast._line_pattern collections.heapq gettext._token_pattern
        statistics._kernel_specs dataclasses._MODULE_IDENTIFIER_RE base64._[ab]85* base64._b32rev
        base64._b32tab2 encodings._cache filecmp._cache *._extension_cache typing._caches
        urllib.parse._parse_cache
        urllib.parse._safe_quoters zipfile.ZipFile._windows_illegal_name_trans_table
        gettext._translations inspect._filesbymodname
        inspect.modulesbyfile ipaddress._address_fmt_re ipaddress.*._netmask_cache
        posixpath._varprog* posixpath._varsub* urllib.parse._hextobyte urllib.parse._*prog
        zipfile._crctable xml.etree.ElementPath._cache jinja2.lexer._lexer_cache
        jinja2.utils.internal_code numpy.finfo._finfo_cache numpy.iinfo._m??_vals
        numpy.lib._datasource._file_openers numpy.ma.core.ufunc_fills
        jax._src.lax.slicing._scatter_apply_cache torch.utils._pytree._cxx_pytree_*
        torch.utils.cpp_extension.JIT_EXTENSION_VERSIONER
    """,
    "it says where code is found, and the code counts by its files": """
        importlib.* zipimport.* linecache.* pkgutil.* sysconfig.* _frozen_importlib* _imp.*
        _sitebuiltins.* inspect.mod_dict torch.utils.cpp_extension.*_HOME
    """,
    "threads, processes and objects that are alive now": """
        asyncio.* concurrent.* multiprocessing.* threading.* _thread.* subprocess.* weakref.*
        selectors.* signal.* socket.* socketserver.* torch.serialization._serialization_tls
    """,
    "it describes the host or the process, and what tells that is a question or is not pure": """
        os.* posix.* sys.* time.* platform.* locale.* builtins.* ctypes.* _ctypes.* uuid.*
        random.* secrets.* torch.cuda.* torch.xpu.* torch.distributed.* torch._C.*
    """,
    "it chooses among ways to the same result": """
        shutil._USE_* shutil._HAS_* shutil._use_* shutil._*_SUPPORTED hashlib.algorithms_*
        tempfile._O_TMPFILE_WORKS zlib.ZLIB*_VERSION compression.zstd.zstd_version* pathlib._os.*
    """,
    "a temporary name is random, and `gettempdir` is a question": """
        tempfile._name_sequence tempfile.tempdir
    """,
    "it must match the interpreter's native code": "re._[cp]*.* sre_*.* _sre.* dis.* opcode.*",
    "it describes a class, whose instances would break if it changed": """
        *._fields *._attributes *._field_defaults typing.*._is_*protocol ast.*.* enum.*
        inspect._ParameterKind.* collections.abc.*
    """,
    "it is built from a set, in another order in each process": "tokenize.*",
    "a mode or a question has its value": """
        numpy._core.*.format_options numpy._core.*._extobj_contextvar torch._tensor_str.PRINT_OPTS
        jax._src.config.* _py_warnings.* xml.etree.ElementTree._namespace_map
    """,
    "only `get_overloads` reads it, which is not pure": "typing._overload_registry",
    "tensors with no data, whose shapes follow from the arguments": "torch._subclasses.*",
}

# Any package adds its own classes to these when it is imported. So only the entries count that
# hold the project's code, a built-in class, or a class from a module that the scan has entered.
REGISTRIES = """
    copyreg.dispatch_table copy.dispatch_table pickle.dispatch_table copy._*_dispatch
    pprint.PrettyPrinter._dispatch torch._storage_classes torch.utils._pytree.*_NODES
    torch.utils._pytree.*SERIALIZED_* jax._src.tree_util._registry jax._src.*_handlers
    jax._src.dtypes._registered_weak_types jax._src.dtypes._types_whose_*
"""
