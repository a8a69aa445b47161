"""What users stored with format version 1 must open in every later release. Never regenerate data/v1: add a data/v2."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.gpu import gpu_cases, gpu_onnxruntime
from lab.gpu.gpu_report import Mode, Status
from support import assert_close, assert_safe_for_cuda, run, stream
from tf2onnx_ctpad import audit, check, fix

V1 = Path(__file__).parents[1] / "data" / "v1"  # the bundle holds TensorFlow's outputs for the model


def test_model_with_our_op(library):
    model, stored = onnx.load(V1 / "kernel.onnx"), np.load(V1 / "reference.npz")
    assert audit(model).layers[0].op == "PaddedConvTranspose"
    assert_safe_for_cuda(fix(model))
    for variant, registered in ((model, None), (model, library), (fix(model), None)):
        assert_close(run(variant, stored["trial0_input0"], registered), stored["trial0_output0"])


def test_bundles(library):
    report = check(fix(V1 / "kernel.onnx"), V1 / "reference.npz")
    assert report.passed and len(report.trials) == 2
    (case,) = gpu_cases.load(V1 / "gpu_bundle.zip")
    assert {entry.status for entry in gpu_onnxruntime.check_layer(Mode.REHEARSAL, case)} == {Status.PASSED}


def test_model_with_state():
    stored = np.load(V1 / "state_tensorflow.npz")
    for model in (onnx.load(V1 / "state.onnx"), fix(V1 / "state.onnx", strategy="subpixel")):
        assert_close(np.stack(list(stream(model, stored["x"]))), stored["y"])


def paths(value, prefix=""):
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in {f"{prefix}.{key}", *paths(item, f"{prefix}.{key}")}}
    return {path for item in value for path in paths(item, prefix)} if isinstance(value, list) else set()


@pytest.mark.parametrize(
    "command, arguments", [("audit", []), ("check", ["--onnx", V1 / "kernel.onnx"]), ("bench", ["--runs", 1])]
)
def test_json_reports_keep_every_field(command, arguments, cli, tmp_path):
    onnx.save(fix(V1 / "kernel.onnx", strategy="explicit"), tmp_path / "m.onnx")
    today = json.loads(cli(command, tmp_path / "m.onnx", *arguments, "--json").out)
    stored = json.loads((V1 / f"{command}.json").read_text())
    assert (today["format"], today["version"]) == (stored["format"], stored["version"])
    assert paths(stored) <= paths(today)
