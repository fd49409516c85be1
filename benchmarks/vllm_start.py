"""Starts of vLLM: a plain restart on its own warm cache, and a new host with our bundle.

    VLLM_PYTHON=/path/to/python python benchmarks/vllm_start.py [FOLDER [STEP ...]]

Times run until the first answer, and CPU time is that of all of a start's processes. The model has
two layers and made-up weights. Its config and tokenizer are downloaded, into HF_HOME if set.
"""

import collections
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from common import environment, heading, row

PYTHON = os.environ.get("VLLM_PYTHON", "")
PROGRAM = Path(__file__).parent / "programs" / "serve.py"
RUN = (sys.executable, "-m", "kernelcache", "run")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = (
    *(f"{os.path.dirname(PYTHON)}/vllm", "serve", MODEL, "--host=127.0.0.1", "--dtype=bfloat16"),
    *("--load-format=dummy", '--hf-overrides={"num_hidden_layers": 2}', "--max-model-len=128"),
    *("--max-num-batched-tokens=128", "--max-num-seqs=2"),
)
# vLLM would otherwise look for this host's outward address, and send usage statistics.
QUIET = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
QUIET |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
QUIET |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def cpu_time(session):
    """Of the processes in that session, and of those that they have waited for."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        ticks += sum(map(int, fields[11:15])) if int(fields[3]) == session else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def printed_tokens(log):
    lines = [line for line in log.read_text().splitlines() if line.startswith("RESULT")]
    return json.loads(lines[0].split(" ", 2)[2]) if lines else None


def served_tokens(port):
    question = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
    body = json.dumps(question | {"model": MODEL, "return_token_ids": True}).encode()
    url = f"http://127.0.0.1:{port}/v1/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)["choices"][0]["token_ids"]
    except OSError:
        return None


def start(work, step, home, front=(), **variables):
    """Its CPU time and its tokens. A server is then ended by SIGTERM."""
    (home := work / home).mkdir(exist_ok=True)
    env = os.environ | QUIET | {"HOME": home, "TMPDIR": home, "PYTHONUNBUFFERED": 1} | variables
    env = {"HF_HOME": work / "models"} | env
    (counted := work / f"{step}.compiles").write_text("")
    env |= {"COUNT_COMPILES": counted, "PYTHONPATH": environment()["PYTHONPATH"]}
    for name in ("PYTHONDONTWRITEBYTECODE", "XDG_CACHE_HOME"):
        env.pop(name, None)
    if "vllm_cpu" in str(list(Path(PYTHON).parents[1].glob("lib/*/site-packages/vllm*"))):
        # `vllm serve` looks up its version under the name of the official package.
        (named := work / "site" / "vllm-0+cpu.dist-info").mkdir(parents=True, exist_ok=True)
        (named / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
        env["PYTHONPATH"] = f"{named.parent}:{env['PYTHONPATH']}"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    is_server, log = step.startswith("serve"), work / f"{step}.log"
    command = [*front, *((*SERVE, f"--port={port}") if is_server else (PYTHON, PROGRAM))]
    began = time.monotonic()
    with open(log, "w") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            env={name: str(value) for name, value in env.items()},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    while (tokens := served_tokens(port) if is_server else printed_tokens(log)) is None:
        if process.poll() is not None:
            sys.exit(f"{step} failed:\n{log.read_text()[-4000:]}")
        time.sleep(0.25)
    spent, wall = cpu_time(process.pid), time.monotonic() - began
    if is_server:
        process.send_signal(signal.SIGTERM)
    status, compiles = process.wait(), dict(collections.Counter(counted.read_text().split()))
    times = f"{spent:.1f} s of CPU in {wall:.1f} s"
    print(f"{step}: {times}, compiles {compiles}, {tokens}, exit status {status}", flush=True)
    return spent, tokens


def main(work, steps):
    def on_new_host(step, bundle):
        shutil.rmtree(work / step, ignore_errors=True)
        given = {"KERNELCACHE_READ_ONLY": work / bundle, "KERNELCACHE_ON_COMPILE": "error"}
        return start(work, step, step, (*RUN, "--summary", "--"), **given)

    def first(step, bundle):
        return start(work, step, "ours", (*RUN, "--summary", "--bundle", work / bundle, "--"))

    plan = {
        "own-cold": lambda step: start(work, step, "own"),
        "own-warm": lambda step: start(work, step, "own"),
        "cold": lambda step: first(step, "job.bundle"),
        "warm": lambda step: on_new_host(step, "job.bundle"),
        "serve-first": lambda step: first(step, "server.bundle"),
        "serve-warm": lambda step: on_new_host(step, "server.bundle"),
    }
    found = {step: plan[step](step) for step in steps or plan}
    assert len({str(tokens) for _, tokens in found.values()}) == 1
    heading("vLLM")
    for step, target in (("cold", ""), ("warm", "0.91x or more")):
        if step in found and f"own-{step}" in found:
            row(f"{step} start", found[f"own-{step}"][0], found[step][0], "s", target)


if __name__ == "__main__":
    if not PYTHON:
        print("skipped: set VLLM_PYTHON to the Python of an environment with vLLM")
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder := sys.argv[1] if sys.argv[1:] else folder).mkdir(exist_ok=True)
        main(Path(folder).resolve(), sys.argv[2:])
