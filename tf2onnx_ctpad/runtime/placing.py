"""A program that opens models on the CUDA provider, and keeps the provider's log and the graph that it would run.

    python placing.py LIBRARIES KERNEL_LIBRARY MODEL...

It runs as a child, since CUDA libraries cannot be unloaded and the log goes to a file descriptor. To start fast it
imports nothing of ours. LIBRARIES is a folder of stub libraries, or empty for the real ones.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
from pathlib import Path
from typing import Any

CUDA = "CUDAExecutionProvider"


def io_on_the_host(session: Any) -> list[str]:
    inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
    pairs = zip(
        [*inputs, *session.get_outputs()],
        [*session.get_input_memory_infos(), *session.get_output_memory_infos()],
        strict=False,
    )
    return [value.name for value, memory in pairs if memory.name != "Cuda"]


def place(ort: Any, model: Path, kernel_library: str) -> None:
    """Leave MODEL.log, and MODEL.placed and MODEL.done or else MODEL.error. MODEL.json has the options to use."""
    asked = json.loads(model.with_suffix(".json").read_bytes())
    options = ort.SessionOptions()
    options.log_severity_level = 0
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(model.with_suffix(".placed"))
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "placed.data")
    for name, value in asked["entries"].items():
        options.add_session_config_entry(name, value)
    with model.with_suffix(".log").open("wb") as log:
        os.dup2(log.fileno(), 2)
    try:
        if kernel_library:
            options.register_custom_ops_library(kernel_library)
        session = ort.InferenceSession(
            model.read_bytes(), options, providers=[(CUDA, asked["provider"])], enable_fallback=0
        )
        if CUDA not in session.get_providers():
            raise RuntimeError("the CUDA provider did not load")
        on_host = io_on_the_host(session) if hasattr(session, "get_input_memory_infos") else []  # It is new in 1.23.
        model.with_suffix(".done").write_text(json.dumps(on_host))
    except Exception as error:  # onnxruntime's errors share no other base class.
        model.with_suffix(".error").write_text(str(error), encoding="utf-8")


def main(libraries: str, kernel_library: str, *models: str) -> None:
    # Once these are loaded, the provider's requests for their names find them before any real ones.
    if libraries:
        for library in Path(libraries).iterdir():
            ctypes.CDLL(str(library))
    import onnxruntime

    if not libraries and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(1)
    for model in models:
        place(onnxruntime, Path(model), kernel_library)
    os._exit(0)  # Unloading the provider takes time, and nothing needs it.


if __name__ == "__main__":
    main(*sys.argv[1:])
