"""Record what onnxruntime 1.12 computes, for the tests of `--match ort-1.12`. From the checkout's root:

    python3.10 -m venv .venv-1.12 && .venv-1.12/bin/pip install onnxruntime==1.12.1 onnx==1.14.1 'numpy<2'
    PYTHONPATH=scripts .venv-1.12/bin/python -m lab.cases.record_ort_1_12 tests/data/ort_1_12.npz

The models and inputs are stored beside the outputs, so the file stays valid if the generator changes.
"""

import sys
from typing import Any

import numpy as np
import onnxruntime

from lab.cases.onnx_layers import draw


def record(path: str) -> None:
    if not onnxruntime.__version__.startswith("1.12."):
        raise SystemExit(f"this needs onnxruntime 1.12, not {onnxruntime.__version__}")
    arrays: dict[str, Any] = {}
    for seed in range(250):
        model, x = draw(seed)
        model.opset_import[0].version = min(model.opset_import[0].version, 15)
        content = model.SerializeToString()
        y = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]
        if y.size <= 600 and len(content) < 3000:
            arrays |= {f"model{seed}": np.frombuffer(content, np.uint8), f"x{seed}": x, f"y{seed}": y}
    np.savez_compressed(path, **arrays)


if __name__ == "__main__":
    record(sys.argv[1])
