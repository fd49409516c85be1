"""The one lexer of Python source, which drops comments and nothing else."""

import sys

import pytest

from kernelcache.adapter import code_digest

NESTED = pytest.mark.skipif(sys.version_info < (3, 12), reason="came with Python 3.12")


def test_comments_do_not_count_and_blank_lines_only_on_request():
    plain, commented = "x = f'{a}'\ny = 2\n", "x = f'{a}'  # it's {\n# more\ny = 2\n"
    assert code_digest(plain) == code_digest(commented)
    texts = (plain, "x = f'{a}'  # more\ny = 2\n", commented)
    first, second, third = (code_digest(text, with_lines=True) for text in texts)
    assert first == second != third


@pytest.mark.parametrize(
    "source",
    [
        "x = '# 2'",
        "x = '''\n# 2'''",
        "x = '\\'# 2'",
        pytest.param('x = f"{d["#"] + 2}"', marks=NESTED),
        pytest.param("x = Rf'{d['a#b']}', 2", marks=NESTED),
    ],
)
def test_a_hash_sign_in_a_string_hides_nothing(source):
    compile(source, "", "exec")
    assert code_digest(source) != code_digest(source.replace("2", "3"))
