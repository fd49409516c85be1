"""What is known about the functions of the standard library, torch, NumPy and JAX.

Whatever is not listed here forbids a shortcut. Each table maps a module to names in it. `*` is all
that the module and its submodules define, and `-name` takes one out again.
"""

_PURE_MODULES = """
    abc argparse array ast base64 binascii bisect blake2 bz2 cmath codecs collections colorsys
    concurrent.futures configparser contextlib contextvars copy copyreg csv dataclasses difflib
    dis elementtree encodings enum errno filecmp fnmatch fractions functools glob graphlib gzip
    hashlib heapq hmac html importlib.metadata importlib.resources io itertools json keyword
    logging lzma marshal math md5 numbers opcode operator pathlib pickle pprint py_warnings queue
    re reprlib secrets sha1 sha2 sha256 sha3 sha512 shlex sre stat statistics string struct
    subprocess tarfile textwrap token tokenize tomllib types typing unicodedata urllib.parse
    warnings weakref weakrefset zipfile zlib annotationlib compression jinja2 markupsafe
    ml_dtypes kernelcache pytest pluggy
"""
_JAX_ARITHMETIC = """
    jax.numpy jax._src.numpy jax.lax jax._src.lax jax._src.nn jax._src.scipy jax._src.ops
    jax.dtypes jax._src.dtypes jax._src.random
"""

# These count by their files, as the DSLs do. But they hold state for the whole process, such as a
# table of functions or LLVM's options, so only what is listed below is pure.
RUNTIMES = ("tvm_ffi", "llvmlite")
_OF_RUNTIMES = """
    llvmlite.ir tvm_ffi.container tvm_ffi._dtype tvm_ffi._tensor tvm_ffi._convert tvm_ffi.stream
    tvm_ffi.cpp tvm_ffi.error tvm_ffi.structural
"""

# The result follows from the arguments. Or it comes from the clock or from true randomness, which
# are no inputs. Or the function only writes. Or what it reads is observed, as files, variables and
# programs are, or is in the key by its name, as the command line and the GPU model are.
PURE = {
    **dict.fromkeys(_PURE_MODULES.split(), "*"),
    **dict.fromkeys(_OF_RUNTIMES.split(), "*"),
    "tvm_ffi": "Function Object Module Tensor Device DLDeviceType from_dlpack",
    "builtins": "* -input -breakpoint -help",
    "contextvars": "* -copy_context",
    "csv": "* -field_size_limit -get_dialect -list_dialects",
    "logging": """
        * -root -getLevelName -getLevelNamesMapping -getHandlerByName -getHandlerNames
        -getLoggerClass -getLogRecordFactory -LogRecord -makeLogRecord
    """,
    "typing": "* -get_overloads",
    "abc": "* -get_cache_token",
    "weakref": "* -getweakrefcount -getweakrefs",
    "statistics": "* -NormalDist",
    "inspect": "* -stack -trace -currentframe -getouterframes -getinnerframes",
    "os.path": "*",
    "posix": "_path_normpath _path_splitroot_ex",
    "shutil": "* -get_terminal_size -disk_usage -make_archive -chown",
    "tempfile": "*",
    "os": """
        environ environb getenv getenvb fspath fsencode fsdecode PathLike DirEntry stat_result
        open close fdopen read pread write lseek fsync dup dup2 pipe stat lstat fstat access
        readlink listdir scandir walk mkdir makedirs rmdir removedirs remove unlink rename replace
        link symlink chmod utime chdir system popen posix_spawn posix_spawnp fork wait waitpid
        _exit waitstatus_to_exitcode WEXITSTATUS WIFEXITED getpid urandom strerror
        getppid register_at_fork
    """,
    "sys": """
        stdout stderr exit audit intern getdefaultencoding
        version_info implementation float_info int_info
    """,
    "time": """
        time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time
        process_time_ns thread_time sleep gmtime struct_time
    """,
    "threading": """
        Thread Timer Lock RLock Condition Event Semaphore BoundedSemaphore Barrier local get_ident
    """,
    "_thread": "_local LockType RLock",
    "multiprocessing": "Pool Process Queue SimpleQueue Pipe Lock get_context",
    "multiprocessing.pool": "Pool ThreadPool",
    "asyncio": """
        run gather sleep wait wait_for create_task to_thread create_subprocess_exec
        create_subprocess_shell
    """,
    "atexit": "register unregister",
    "fcntl": "flock lockf",
    "gc": "collect",
    "importlib": "invalidate_caches",
    "importlib._common": "files as_file",  # where Python 3.10 has those of importlib.resources
    "importlib.util": "find_spec",
    "pkgutil": "get_data",
    "platform": "machine system python_version python_version_tuple python_implementation",
    "random": "Random SystemRandom",
    "_random": "Random",
    "traceback": "print_exc format_exception format_exception_only print_exception",
    "uuid": "UUID uuid3 uuid4 uuid5",
    # The observer sees the arguments of each call through a library.
    "ctypes": """
        CDLL cdll POINTER pointer byref cast sizeof addressof alignment memmove memset string_at
        create_string_buffer Structure Union Array _SimpleCData _Pointer c_bool c_byte c_char
        c_char_p c_double c_float c_int c_int8 c_int16 c_int32 c_int64 c_long c_longlong c_short
        c_size_t c_ssize_t c_ubyte c_uint c_uint8 c_uint16 c_uint32 c_uint64 c_ulong c_ulonglong
        c_ushort c_void_p c_wchar_p
    """,
    "_ctypes": "_unpickle",
    "ctypes.util": "find_library",
    # Besides its ufuncs, its scalar types, and the functions that dispatch on an array.
    "numpy": """
        arange array asanyarray asarray ascontiguousarray asfortranarray asarray_chkfinite asmatrix
        bartlett base_repr binary_repr blackman broadcast broadcast_shapes diag_indices dtype empty
        errstate eye finfo format_float_positional format_float_scientific from_dlpack frombuffer
        fromfile fromfunction fromiter fromstring full genfromtxt hamming hanning identity iinfo
        index_exp indices isdtype isfortran isscalar issubdtype iterable kaiser load loadtxt
        mask_indices matrix memmap mgrid ndarray ndenumerate ndindex nditer ogrid ones poly1d
        printoptions promote_types recarray require tri tril_indices triu_indices vectorize zeros
        c_ r_ s_ -shares_memory -may_share_memory
    """,
    **dict.fromkeys(("numpy.dtypes", "numpy._typing"), "*"),
    "numpy.fft": "fftfreq rfftfreq",
    # A generator that the call makes for itself follows from its seed.
    "numpy.random": "default_rng Generator RandomState SeedSequence PCG64 MT19937 Philox SFC64",
    "torch": """
        Size device dtype layout memory_format iinfo is_tensor is_storage numel no_grad enable_grad
        inference_mode set_grad_enabled autocast SymInt SymFloat SymBool
    """,
    "torch.autograd": "Function",
    "torch.autograd.function": "FunctionMeta",
    "torch.nn": "Module",
    "torch.utils._contextlib": "*",
    "torch.utils._pytree": "*",
    "torch.utils.dlpack": "to_dlpack from_dlpack",
    "torch.utils.cpp_extension": "load load_inline include_paths library_paths",
    "torch.torch_version": "TorchVersion",
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode is_fake",
    "torch._C": "_cuda_getCurrentRawStream",
    # Whether there is a GPU counts with the target. A stream says where code runs, not what it is.
    "torch.cuda": """
        is_available is_initialized is_current_stream_capturing current_stream default_stream
        Stream ExternalStream Event stream device synchronize init empty_cache get_device_capability
        get_device_properties get_device_name is_bf16_supported mem_get_info
    """,
    "torch.cuda.nvtx": "*",
    "torch.distributed": "is_available",
    "jax": "Array ShapeDtypeStruct P",
    "jax.core": "ShapedArray",
    **dict.fromkeys(("jax.tree_util", "jax._src.tree_util", "jax._src.tree"), "*"),
    # Its classes are handles and enums. The GPU model and NVRTC count by these names.
    "cuda.bindings.nvrtc": "*",
    "cuda.bindings.driver": """
        cuInit cuDeviceGet cuDeviceGetAttribute cuDeviceGetName cuDevicePrimaryCtxRetain
        cuDevicePrimaryCtxRelease cuCtxGetCurrent cuCtxSetCurrent cuGetErrorName cuGetErrorString
    """,
    "cuda.bindings.runtime": """
        cudaDeviceGetAttribute cudaGetDeviceProperties cudaGetErrorName cudaGetErrorString
    """,
}

# Pure but for their package's modes, such as the default dtype, which the key then holds. So are
# torch's operators, unless torch marks them as random.
WITH_MODES = {
    "torch": "tensor as_tensor asarray from_numpy frombuffer from_dlpack finfo load save",
    "torch.nn.functional": "cross_entropy interpolate logsigmoid normalize softmin softsign",
    "jax": "eval_shape typeof vmap",
    **dict.fromkeys(_JAX_ARITHMETIC.split(), "*"),
}

# Asked as soon as a scan reaches them. The key holds the answer.
SETTINGS = {
    "torch": """
        get_default_dtype get_default_device get_num_threads get_num_interop_threads is_grad_enabled
        is_inference_mode_enabled is_autocast_enabled get_autocast_dtype is_autocast_cpu_enabled
        get_autocast_cpu_dtype get_autocast_gpu_dtype is_autocast_cache_enabled is_anomaly_enabled
        are_deterministic_algorithms_enabled is_deterministic_algorithms_warn_only_enabled
        get_deterministic_debug_mode get_float32_matmul_precision initial_seed
    """,
    "torch.backends.cuda": """
        is_built flash_sdp_enabled mem_efficient_sdp_enabled math_sdp_enabled cudnn_sdp_enabled
    """,
    "torch.cuda": "device_count",
    "torch.jit": "is_scripting is_tracing",
    "torch.distributed": "is_initialized get_rank get_world_size get_backend",
    "numpy": "get_printoptions geterr getbufsize",
}

# Asked only if their line runs, since hosts differ in them. `questions.PLAIN` has more.
QUESTIONS = {
    "os.sched_getaffinity": {"os": "sched_getaffinity"},
    "os.path.expanduser": {"os.path": "expanduser"},
    "hash": {"builtins": "hash"},
    "time.tzname": {
        "time": "tzname timezone altzone daylight localtime mktime strftime strptime ctime asctime",
        "datetime": "*",
    },
    "csv.list_dialects": {"csv": "reader writer DictReader DictWriter"},
    "xml.etree.ElementTree.register_namespace": {"xml.etree": "*"},
    "decimal.getcontext": {"decimal": "*"},
    "sysconfig.get_config_vars": {"sysconfig": "*"},
    "torch.cuda.current_device": {"torch.cuda": "current_device"},
}

# Native code that opens the path that it is given.
NATIVE = {"torch": "from_file", "tvm_ffi": "load_module"}

# The observer sees these only where code looks them up in `os`.
OBSERVED_IN_OS = {"stat", "lstat", "access", "readlink", "read", "pread", "fstat", "open"}

# The methods that are not pure, of the classes above. They go by their names alone.
METHODS_THAT_ASK = {
    "cwd": "os.getcwd",
    "isatty": "os.isatty",
    "home": "os.path.expanduser",
    "expanduser": "os.path.expanduser",
}
# These tell which GPU a new tensor or stream is on, and so perhaps the rank.
OF_THE_DEVICE = {"device", "get_device", "device_index"}
# The attributes of an array that its description covers. Its methods compute with those.
OF_AN_ARRAYS_VALUE = {
    *("T", "mT", "dtype", "shape", "strides", "size", "ndim", "nbytes", "itemsize", "flags"),
    *("real", "imag", "flat", "data", "device", "__doc__", "__hash__", "__array_priority__"),
}
# These properties tell one GPU of a model from another.
OF_ONE_GPU = {"uuid", "pci_bus_id", "pci_device_id", "pci_domain_id"}
RANDOM_METHODS = {
    *("bernoulli", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_"),
    *("multinomial", "normal_", "random_", "uniform_"),
}
