"""Artifacts in torch's structured trace, for tlparse. Only if the program imported torch."""

from __future__ import annotations

import json
import sys

from kernelcache._model.event import CompileEvent

ARTIFACT = "native_dsl_compile"


def write(event: CompileEvent) -> None:
    trace = getattr(sys.modules.get("torch._logging"), "trace_structured", None)
    if trace is not None:
        # Without TORCH_TRACE, torch has no handler and calls neither function.
        trace(
            "artifact",
            metadata_fn=lambda: {"name": ARTIFACT, "encoding": "json"},
            payload_fn=lambda: json.dumps(event.as_dict()),
            expect_trace_id=False,
        )
