"""`python benchmarks` runs every benchmark. Each is also a script of its own."""

import subprocess
import sys
from pathlib import Path

failed = []
for script in sorted(Path(__file__).parent.glob("[a-z]*.py")):
    if script.name not in ("common.py", "hook_time.py"):
        print(f"\n{script.name}", flush=True)
        if subprocess.run([sys.executable, script], check=False).returncode:
            failed.append(script.name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
