"""Which flags and shell lines are understood."""

import subprocess

import pytest

from kernelcache._inputs.programs import assembly, headers, known_flags, scripts

# As libraries pass them.
KNOWN = {
    "torch": "-MMD -MF a.d -DTORCH_EXTENSION_NAME=a -isystem /t -fPIC -std=c++20 -c a.cc -o a.o "
    "--compiler-options -fPIC --expt-relaxed-constexpr -gencode=arch=compute_90,code=sm_90 "
    "-Xcudafe --diag_suppress=cc_clobber_ignored --generate-dependencies-with-compile "
    "--dependency-output a.d -shared -L/t -ltorch -Wl,-rpath,/t -ccbin gcc",
    "inductor": "-O3 -DNDEBUG -fno-trapping-math -funsafe-math-optimizations -ffinite-math-only "
    "-ffp-contract=off -fexcess-precision=fast -fno-tree-loop-vectorize -march=native -Wall "
    "-pedantic -fopenmp -include p.h -Winvalid-pch -x c++-header -mavx512f -lgomp -g1 -E -P",
    "flashinfer": "--compress-mode=size -Xfatbin=-compress-all -use_fast_math --threads=4 "
    "-static-global-template-stub=false --device-entity-has-hidden-visibility=false -lineinfo "
    "-Xptxas=--register-usage-level=10 --ptxas-options=-v,--opt-level=1 -l:libcudart.so.13 -dc",
    "deepgemm": "--diag-suppress=39,161 --compiler-options=-fPIC,-O3,-fconcepts,-Wno-abi -cubin "
    "--gpu-architecture=sm_90a --ptxas-options=--verbose,--warn-on-local-memory-usage",
    "hipcc": "--offload-arch=gfx942:sramecc+ -fno-gpu-rdc -mllvm -amdgpu-early-inline-all=true "
    "-Rpass-analysis=kernel-resource-usage --genco -fcuda-flush-denormals-to-zero",
    "nvrtc": "-default-device --device-as-default-execution-space -ftz=true --std=c++17 -dlto "
    "--generate-line-info --pch --maxrregcount=64 -arch=sm_90 --device-int128",
}
UNKNOWN = [
    *("-specs=nano", "-B/tools", "-fplugin=check", "-fprofile-use", "-fmodules-ts", "-Tlink.ld"),
    *("--sysroot=/other", "-include-pch", "-Xclang", "-fsanitize-ignorelist=a", "--library=n"),
    *("-Wl,--version-script=v", "-Wl,@more", "-Xcompiler=-O2,-fauto-profile", "--ldir=/l"),
    *("-Xptxas=--apply-controls=a.bin", "-Xptxas=-optf,more", "-fnew-in-a-later-gcc"),
]


@pytest.mark.parametrize("library", KNOWN)
def test_the_flags_of_supported_libraries_are_known(library, tmp_path):
    assert known_flags.unknown(KNOWN[library].split(), str(tmp_path)) == ""


@pytest.mark.parametrize("flag", UNKNOWN)
def test_a_flag_that_may_read_a_file_is_not(flag, tmp_path):
    assert known_flags.unknown(["-O2", flag], str(tmp_path))


@pytest.mark.parametrize(
    "words",
    ['"$@"', "$@ $1", '"$*" a"$A"b', "$A '$A' \\$A", '"a \\"b\\" \\n" é', "${A}x $2 \\\n c # d"],
)
def test_words_are_split_as_the_shell_splits_them(words):
    text, arguments = f"printf '%s\\n' {words}", ["script", "one two", "three"]
    theirs = subprocess.check_output(["sh", "-c", text, *arguments], env={"A": "x y"}, text=True)
    (command,) = scripts.commands_in(text, arguments, {"A": "x y"}.__getitem__)
    assert command.words[2:] == theirs.splitlines()


@pytest.mark.parametrize(
    "text",
    ["a; b", "a && b", "a &", "(a)", "a `b`", "a ~/b", "a {b,c}", "a <<E", "A=1", "a ${B:-c}"],
)
def test_anything_more_is_refused(text):
    with pytest.raises(ValueError):
        list(scripts.commands_in(text, ["sh"], lambda _: ""))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (r'asm("T: .incbin \"a.bin\"\n.include \"b.s\"");', ["a.bin", "b.s"]),
        ('T: .INCBIN "a.bin", 4', ["a.bin"]),
        ('asm(R"(.incbin "a.bin")");', ["a.bin"]),
        ("options.include (a); b = {.include = 1}; c.included", []),
        (r'asm(".incbin \"folder/" NAME "\"");', [""]),
        (r'asm(".incbin "NAME"\n");', [""]),
        (r'asm(".incbin \"%c0\"" :: "i"(1));', [""]),
        ('#define DIRECTIVE ".incbin"', [""]),
        (".include NAME", [""]),
        ('asm(DIRECTIVE(incbin, "a.bin"));', [""]),
        (r'asm(".inc" "bin \"a.bin\"");', [""]),
        (r'.incbin "\parameter"', [""]),
        ('EMBED(include, "a.s");', [""]),
        ('#define embed(a, b) x\nembed(include, "a.s");', [""]),
        ("#define DIRECTIVE include\n", [""]),
        (r'asm("." "include \"a.s\"");', [""]),
        ('void f(bool include) { text.find("include"); }', []),
    ],
)
def test_a_file_that_assembly_reads_is_known_only_if_it_is_spelled_out(text, names):
    assert assembly.files_in(text) == assembly.files_in(headers.outline(text)) == names
