"""The flags that make a compiler read no file but those that `flags.Flags` finds.

Others do, such as -specs, -B, -fplugin and -fprofile-use, and new ones keep coming. So a compile
with a flag that is not listed here is not stored.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kernelcache._model import pattern


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# What follows -f. Every -fno- flag is known too.
_FEATURES = _any_of(r"""
    PIC pic PIE pie plt common builtin freestanding permissive exceptions rtti openmp(-simd)? lto
    fat-lto-objects fast-math math-errno finite-math-only signed-zeros trapping-math rounding-math
    (unsafe-math-optimizations|associative-math|reciprocal-math|signaling-nans|honor-\w+) fp-[\w-]+
    excess-precision cx-[\w-]+ denormal-[\w-]+ approx-func single-precision-constant wrapv trapv
    strict-[\w-]+ (un)?signed-char short-(enums|wchar) char8_t coroutines concepts[\w-]* ms-\w+
    sized-deallocation aligned-\w+ abi-[\w-]+ constexpr-[\w-]+ template-[\w-]+ bracket-depth
    visibility[\w-]* semantic-interposition (function|data)-sections omit-frame-pointer
    stack-(protector[\w-]*|clash-protection|check|usage) cf-protection (asynchronous-)?unwind-tables
    unroll-[\w-]+ peel-loops inline[\w-]* (tree|loop|ipa|align|schedule|sched|split|gcse)-[\w-]+
    (slp-)?vectorize vect-cost-model prefetch-loop-arrays tracer web rename-registers merge-[\w-]+
    devirtualize[\w-]* optimize-[\w-]+ lax-vector-conversions tls-model threadsafe-statics
    diagnostics-(color|show-[\w-]+) color-diagnostics message-length max-errors error-limit
    opt-info[\w-]* time-report verbose-asm syntax-only (file|debug|macro)-prefix-map random-seed
    sanitize sanitize-recover (exec|input)-charset pch-preprocess use-ld trivial-auto-var-init
    (gpu|cuda|hip)-(rdc|flush-denormals-to-zero|approx-transcendentals) device-syntax-only
    """)
# Of nvcc and NVRTC, with one or two dashes.
_OF_CUDA = _any_of(r"""
    cuda cubin fatbin ptx optix-ir ltoir preprocess compile link lib shared d[cw] device-[cw] dlink
    device-link generate-(nonsystem-)?dependencies(-with-compile)? dependency-(output|target-name)
    generate-dependency-targets output-file odir output-directory pre-include library-path
    (un)?define-macro include-path system-include ccbin compiler-bindir allow-unsupported-compiler
    cudart cudadevrt use-local-env debug device-debug lineinfo generate-line-info optimize dopt
    opt(imization)?-info Ofast-compile dlink-time-opt d?lto gen-opt-lto noeh no-exceptions std x
    (no-host-device|nohd)[\w-]+ expt-relaxed-constexpr (expt-)?extended-lambda machine threads t
    static-global-template-stub device-entity-has-hidden-visibility forward-unknown-[\w-]+
    split-compile(-extended)? keep keep-dir save-temps nodlink no-device-link arch code gencode
    gpu-architecture gpu-code generate-code rdc relocatable-device-code entries maxrregcount
    use_fast_math ftz prec-div prec-sqrt fmad extra-device-vectorization default-stream
    disable-warnings keep-device-functions src-in-ptx source-in-ptx restrict res-usage
    resource-usage ewp extensible-whole-program no-compress compress-mode (no-)?err-no
    (no-)?display-error-number diag[-_](error|suppress|warn) brief-diag(nostics)? jtd
    jump-table-density reloc(atable)?-ptx device-stack-protector frandom-seed ftemplate-[\w-]+
    default-device device-as-default-execution-space device-(int|float)128 minimal no-cache
    builtin-[\w-]+ no-source-include (no-)?version-ident pch pch-(dir|verbose|messages)
    instantiate-templates-in-pch use-bundled-headers enable-tile list-gpu-\w+ W[\w-]+
    optf options-file verbose version help
    """)
_OF_COMPILERS = pattern(
    # Macros, folders, libraries and outputs. `Flags` follows the paths in them.
    r"(?s:-(?:[DUILo]|l(?!dir|ibdevice)|isystem|iquote|idirafter|include(?!-)|imacros|M[FTQ]).*)"
    r"|-(?:[cESPCHGVwvsr]|MM?D?|MP|dM|O\w*|g(?!cc-)[\w-]*|[WR][\w+-]*|m[\w.+-]+|x[\w+-]+|t\d+|Ofc)(?:=.*)?"
    r"|-(?:pthread|pipe|ansi|pedantic(?:-errors)?|(?:no-)?pie|rdynamic|(?:static|shared)[\w+-]*)?"
    r"|-(?:nostd(?:inc|lib)\+*|nodefaultlibs|nostartfiles|dump(?:machine|(?:full)?version))"
    r"|-(?:Qunused-arguments|undefined|stdlib=libstdc\+\+|z)|--param(?:=.*)?"
    r"|--(?:genco|offload-compress|(?:offload|cuda-gpu)-arch=.*|(?:cuda|offload)-device-only)"
    rf"|-fno-[\w+-]+(?:=[\w,-]*)?|(?:-f{_FEATURES}|--?{_OF_CUDA})(?:=.*)?"
)
_OF_LINKERS = pattern(
    r"-[Llo].*|-z\w*|-O\d|-[rsSxXEu()]|-B(?:static|dynamic|symbolic[\w-]*)|--?"
    + _any_of(r"""
        rpath soname shared (no-)?as-needed (no-)?whole-archive (start|end)-group (no-)?gc-sections
        no-undefined (no-)?allow-[\w-]+ unresolved-symbols undefined export-dynamic exclude-libs
        strip-(all|debug) build-id hash-style (en|dis)able-new-dtags (no-)?relax sort-\w+ icf wrap
        (push|pop)-state eh-frame-hdr (no-)?fatal-warnings (no-)?warn-[\w-]+ compress-debug-sections
        """)
    + r"(?:=.*)?"
)
# The tools behind a compiler have too many switches to list, and those that read a file name it.
_WITHOUT_A_PATH = pattern(r"(?!--?(?:optf|options-file|load|plugin))[\w=:+-]*")

_COMPILER, _LINKER, _TOOL = "compiler", "linker", "tool"
# Options whose value is flags for another program.
_FOR_ANOTHER = {
    **dict.fromkeys(("-Xcompiler", "--compiler-options", "-Xpreprocessor", "-Wp"), _COMPILER),
    **dict.fromkeys(("-Xlinker", "--linker-options", "-Wl"), _LINKER),
    **dict.fromkeys(("-Xptxas", "--ptxas-options", "-Xnvlink", "--nvlink-options"), _TOOL),
    **dict.fromkeys(("-Xcudafe", "-Xcicc", "-Xfatbin", "-Xassembler", "-Wa", "-mllvm"), _TOOL),
}
_OPTION_AND_VALUE = pattern(r"(?s)(-[\w-]+)(?:[=,](.*))?")


def _by_program(words: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The compiler's own words, and those that it passes on."""
    own, passed = list[str](), {name: list[str]() for name in (_COMPILER, _LINKER, _TOOL)}
    remaining = iter(words)
    for word in remaining:
        if (found := _OPTION_AND_VALUE.fullmatch(word)) and found[1] in _FOR_ANOTHER:
            value = next(remaining, "") if found[2] is None else found[2]
            passed[_FOR_ANOTHER[found[1]]] += re.findall(r"""[^\s,"']+""", value)
            own += () if value.startswith("-") else [value]  # it may be a path with a space
        else:
            own.append(word)
    return own, passed


def has_own(words: Sequence[str], *options: str) -> bool:
    """Whether the compiler itself gets one of these. To a linker, -E and -S mean other things."""
    return any(word in options for word in _by_program(words)[0])


def operands(words: Sequence[str]) -> list[str]:
    """Those that are no flags, for whichever program. Any of them may be a file."""
    own, passed = _by_program(words)
    inner = operands(passed[_COMPILER]) if passed[_COMPILER] else []
    return [word for word in (*own, *inner, *passed[_LINKER]) if not word.startswith("-")]


def unknown(words: Sequence[str], cwd: str) -> str:
    """The first flag that is not known, or "". Other words are files, or a flag's value."""
    own, passed = _by_program(words)
    return (
        next((word for word in own if word[:1] == "-" and not _OF_COMPILERS.fullmatch(word)), "")
        or (unknown(passed[_COMPILER], cwd) if passed[_COMPILER] else "")
        or next((word for word in passed[_LINKER] if not _is_known_to_linker(word)), "")
        or next((word for word in passed[_TOOL] if not _is_switch(word, cwd)), "")
    )


def _is_known_to_linker(word: str) -> bool:
    return not word.startswith(("-", "@")) or bool(_OF_LINKERS.fullmatch(word))


def _is_switch(word: str, cwd: str) -> bool:
    is_file = os.path.isfile(os.path.join(cwd, word.rpartition("=")[2]))
    return bool(_WITHOUT_A_PATH.fullmatch(word)) and not is_file
