"""What Dynamo may meet in a trace that we store. Anything else is traced in every process."""

import re

# Dynamo's classes for the objects that it reads. For these, facts hold all that it takes from them.
VARIABLES = {
    f"{name}Variable"
    for name in """
    Constant LazyConstant ConstantLike TorchVersion Enum Typing Object Unspecialized Tensor SymNode
    UnspecializedPython Size Slice Range List Tuple NamedTuple StructSequence Deque Set Frozenset
    OrderedSet ConstDict OrderedDict DefaultDict NNModuleHooksDict MappingProxy DictKeySet
    MutableMapping UserDefinedObject UserDefinedDict UserDefinedList UserDefinedTuple UserDefinedSet
    FrozenDataClass UserDefinedClass UserDefinedEnumClass UserDefinedExceptionClass
    UnspecializedNNModule UnspecializedBuiltinNNModule PythonModule ContextVar LoggingLogger
    UserFunction UserMethod WrapperUserFunction WrapperUserMethod FunctoolsPartial FunctoolsWraps
    PolyfilledFunction SkipFunction DelayGraphBreak SysFunction Itertools Inspect InspectSignature
    TreeMapOnlyFunction PyTreeGetNodeTypeFunction PyTreeTreeIsLeafFunction OrderedSetClass
    Builtin DictBuiltin IterBuiltin GetAttrBuiltin HasAttrBuiltin SetAttrBuiltin ListBuiltin
    BuiltinMethod BoundBuiltinMethod MethodWrapper MethodDescriptor WrapperDescriptor
    GetSetDescriptor MemberDescriptor ClassMethodDescriptor StaticMethod ClassMethod Property
    GetAttr TorchInGraphFunction TorchCtxManagerClass AutocastMode NullContext DispatchKeySet
    AutogradFunction CheckpointHigherOrder CondHigherOrder WhileLoopHigherOrder WrapHigherOrder
    FlexAttentionHigherOrder FunctorchHigherOrder TorchFunctionMode Cell Comptime
    GenericContextWrapping
    """.split()  # noqa: SIM905
} | {"CollectionsNamedTupleFunction", "LazyVariableTracker"}
# Of those, the ones for which the trace holds the value itself.
CONSTANTS = {
    f"{name}Variable"
    for name in ("Constant", "ConstantLike", "Enum", "Typing", "Size", "NullContext")
}
# Dynamo's classes for what the traced code makes. These ask nothing beyond facts and the key.
_MADE = """
    ComputedLazyConstant StringFormat FakeId FakeItem Null Deleted Unknown NewGlobal Lambda Super
    CallMethod TupleGetter DunderDict DictItems DictKeys DictValues
    Chain Filter Map Zip ZipLongest CountIterator DequeIterator DequeReverseIterator ListIterator
    ObjectIterator RangeIterator RepeatIterator TupleIterator
    NestedUserFunction WrappedNestedUserFunction WrappedUserFunction WrappedUserMethod
    WrappedSkipFunction LocalGeneratorFunction LocalGeneratorObject WithEnterFunction
    WithExitFunction FunctionDecoratedByContextlibContextManager
    ContextlibContextManagerLocalGeneratorObject UserDefinedConstant UserDefinedDeque
    Exception AttributeError StopIteration UserDefinedExceptionObject Traceback FrameSummary
    GradMode InferenceMode TorchFunctionDisable TorchFunctionModeStack
    DisabledSavedTensorsHooks VmapIncrementNestingCtxManager SDPAKernel FxTracebackAnnotate
    ProfilerContext ProfilerRecordFunctionContext ErrorOnGraphBreak Stream CudaStream
    CatchWarningsCtxManager AutogradFunctionApply AutogradFunctionContext RemovableHandle
    UntypedStorage
"""
MADE = VARIABLES | {f"{name}Variable" for name in _MADE.split()}
MADE |= {f"{name}Iterator" for name in ("Dict", "DictItems", "DictKeys", "DictValues", "Set")}
# The traced code may catch these. Facts cover their causes, but not that of a NameError, say.
ERRORS = {
    *(AttributeError, KeyError, IndexError, StopIteration, GeneratorExit, TypeError, ValueError),
    *(AssertionError, RuntimeError, NotImplementedError, ZeroDivisionError, OverflowError),
}
BUILTIN_CONSTANTS = {"Ellipsis", "NotImplemented", "__debug__", "__doc__", "__name__", "__spec__"}
# Their results hold addresses, or names that no fact covers. The standard library only compares
# addresses, as `inspect.unwrap` does.
UNSAFE_BUILTINS = (id, hash, dir)
UNSAFE_WORDS = {"co_filename", "co_firstlineno", "tb_lineno", "__subclasses__"}
# An object's address, or a field of `str.format` that reads an attribute of its argument.
UNSAFE_TEXT = re.compile(r" at 0x[0-9a-f]{6}|\{\w*(\[\w+\])*\.[^\W\d]\w*[^{}]*\}")

# Dynamo answers calls of these itself, from their arguments alone or from what the key holds.
_ANSWERED = """
    is_compiling is_dynamo_compiling is_exporting is_scripting is_tracing is_fx_tracing _is_tracing
    is_fx_symbolic_tracing _get_tracing_state is_in_onnx_export _is_make_fx_tracing
    is_tensor is_tensor_like is_floating_point is_complex numel promote_types result_type can_cast
    has_torch_function has_torch_function_unary has_torch_function_variadic _has_torch_function
    _has_torch_function_unary _has_torch_function_variadic _is_torch_function_enabled
    _is_torch_function_mode_enabled _is_torch_function_all_disabled _len_torch_function_stack
    is_grad_enabled is_inference_mode_enabled _assert _check _check_with get_enum annotate
    _single _pair _triple _quadruple _ntuple parse broadcast_shapes _shape_as_tensor
    guard_or_true guard_or_false statically_known_true statically_known_false guard_size_oblivious
    sym_int sym_float sym_max sym_min sym_not sym_and sym_or sym_size sym_stride elementwise_dtypes
    _log_api_usage_once has_free_unbacked_symbols has_static_value guard_scalar
    _push_on_torch_function_stack _pop_torch_function_stack
"""
ANSWERED = set(_ANSWERED.split())
PURE_MODULES = {"math", "cmath", "_operator", "operator", "re"}
# Dynamo has its own versions of these, but calls the real one if the arguments are constants.
FOLDED = {
    *("all", "any", "sum", "cast", "concat", "countOf", "intern", "pack", "unpack", "fspath"),
    *("_fx_map_arg", "_fx_map_aggregate"),
}
# A function of torch with such a name only tells of some state, so it can be asked again.
GETTER = re.compile(r"_?(get|is|are|has|current)_\w+|(?!_?set_)\w+_enabled")
