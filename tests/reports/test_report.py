"""`kernelcache report`, as a browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from harness import wait_until

from kernelcache import CompileEvent

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "\"'></div></td><script>document.title='owned'</script><img src=x onerror=alert(1)>&amp;"
PROGRAM = f"""
    import os, time, kernelcache, probe

    @kernelcache.jit_cache(op={HOSTILE!r})
    def build(text):
        probe.compiled()
        return b""

    @probe.during_compile  # ranks do not take turns in a function that waits in a loop
    def hold():
        while not os.path.exists("go"):
            time.sleep(0.01)

    build({HOSTILE!r})
    build("other")
"""
# The page allows no script, so a frame around it does the measuring.
FRAME = """<iframe src="report.html" width="1200" onload="
    const page = this.contentDocument, all = (css, top = page) => [...top.querySelectorAll(css)];
    const width = (css, row) => Math.max(0, ...all(css, row).map(bar => bar.offsetWidth));
    document.body.textContent = JSON.stringify({
        title: page.title,
        active: all('script, img, [src], [href], [onerror]').length,
        overflows: page.documentElement.scrollWidth > 1200,
        processes: all('.process').map(row => ({
            label: row.firstChild.innerText,
            compile: width('.compile', row),
            wait: width('.wait', row),
            tip: row.querySelector('.bar').title,
        })),
        functions: all('.functions td:first-child').map(cell => cell.innerText),
        kernels: all('.kernels td:first-child').map(cell => cell.innerText),
        candidates: all('.candidates tbody tr').map(row => [row.innerText, width('.meter i', row)]),
        reasons: all('.reasons td:last-child').map(cell => cell.innerText),
    })"></iframe>"""


def in_chromium(folder):
    (folder / "frame.html").write_text(FRAME)
    command = [
        *(CHROMIUM, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *(f"--user-data-dir={folder}/profile", "--allow-file-access-from-files", "--dump-dom"),
        (folder / "frame.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def is_waiting(project):
    inode = (project.cache / "lock").stat().st_ino
    with open("/proc/locks") as locks:
        return any("->" in line and f":{inode} " in line for line in locks)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_a_browser_shows_who_compiled_who_waited_and_why(project):
    project.write("main.py", PROGRAM)
    first = project.start(env={"RANK": 0})
    wait_until(lambda: first.so_far().compiles)
    second = project.start(env={"RANK": 1})
    wait_until(lambda: is_waiting(project))
    project.write("go", "")
    first.finish(), second.finish()
    assert "from 4 events" in project.cli("report", "-o", "report.html").stdout

    page = in_chromium(project.root)
    assert (page["title"], page["active"], page["overflows"]) == ("kernelcache report", 0, False)
    compiler, waiter = page["processes"]
    assert compiler["label"].startswith(f"rank 0, pid {first.process.pid}")
    assert compiler["compile"] > 0 and waiter["wait"] > 0
    assert waiter["tip"].startswith(f"{HOSTILE} [bytes] waited for another compile")
    assert page["functions"] == [HOSTILE]
    assert page["reasons"] == [e["reason"] for e in project.events()[::-1] if e["compiled"]]
    assert any("<script>" in reason for reason in page["reasons"])


def test_an_empty_cache_gives_a_page_and_a_bad_path_an_error(project):
    assert "No events are recorded" in project.cli("report", "-o", "-").stdout
    failed = project.cli("report", "-o", "missing/report.html", check=False)
    assert failed.status == 1 and "cannot write missing/report.html" in failed.stderr


def test_a_flood_of_hits_leaves_the_page_small_and_keeps_the_compile(project):
    def line(time, outcome, reason=""):
        event = CompileEvent("f", "", outcome, bool(reason), 1.0, "", 0, 0, reason, time=time)
        return json.dumps(event.as_dict()) + "\n"

    lines = [line(1e9, "compiled", "the one reason")]
    lines += (line(1e9 + 86400 + n / 100, "disk_hit") for n in range(10_000))
    project.write("../cache/events-v1/2001-09-09-host-0.jsonl", "".join(lines))
    written = project.cli("report", "--json").json()
    page = (project.root / written["path"]).read_text()
    assert written["events"] == 10_001 and len(page) < 500_000
    assert "The latest 2,001 of 10,001 events" in page and "<td>the one reason</td>" in page
    assert page.count('class="timeline"') == 2
