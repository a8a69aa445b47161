"""What users stored with a release must open in every later one. Never regenerate a folder of data: add another."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.gpu import gpu_cases, gpu_onnxruntime
from lab.gpu.gpu_report import Mode, Status
from support import assert_close, assert_safe_for_cuda, run, stream
from tf2onnx_ctpad import Runner, audit, check, first_state, fix, predict

V1 = Path(__file__).parents[1] / "data" / "v1"  # the bundle holds TensorFlow's outputs for the model
V030 = V1.with_name("0.3.0")  # and so does each model's reference here
V040 = V1.with_name("0.4.0")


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
    original, migrated = onnx.load(V1 / "state.onnx"), fix(V1 / "state.onnx", strategy="subpixel")
    for model in (original, migrated):
        assert_close(np.stack(list(stream(model, stored["x"]))), stored["y"])
        runner = Runner(model, "cpu")
        assert_close(np.stack([next(iter(runner(x).values())) for x in stored["x"]]), stored["y"])
    assert_close(run(original, stored["x"][0]), stored["y"][0])  # Its first call still needs no state.
    with pytest.raises(ValueError, match="Required inputs"):
        run(migrated, stored["x"][0])


def test_model_with_a_serving_record():
    report = check(V030 / "channels_last.onnx", V030 / "channels_last_reference.npz")
    assert report.passed and report.options == {"prefer_nhwc": "1", "fuse_conv_bias": "1"}
    assert audit(V030 / "channels_last.onnx").target == "cuda-nhwc"


def test_model_with_plain_state_and_a_bundle_of_two_series():
    model = V030 / "plain_state.onnx"
    assert [value.tolist() for value in first_state(model).values()] == [[[0.5, -0.25]]]
    for variant in (model, fix(model, target="cuda")):
        report = check(variant, V030 / "plain_state_reference.npz")
        trials = {item.file: item.trials for item in report.files}
        assert report.passed and trials == {"sounds/a.wav": (0, 1, 2), "sounds/b.wav": (3, 4, 5)}


def test_gpu_bundle_of_version_2():
    (case,) = gpu_cases.load(V030 / "gpu_bundle.zip")
    assert len(case.calls) == 6 and case.options == {"enable_cuda_graph": "1"}
    assert {entry.status for entry in gpu_onnxruntime.check_model(Mode.REHEARSAL, case)} == {Status.PASSED}


DROPPED_IN_VERSION_2 = {"check": "first_divergent_layer", "bench": "variants"}


def paths(value, prefix=""):
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in {f"{prefix}.{key}", *paths(item, f"{prefix}.{key}")}}
    return {path for item in value for path in paths(item, prefix)} if isinstance(value, list) else set()


@pytest.mark.parametrize(
    "name, command",
    [("audit", ["audit"]), ("check", ["fix", "--check", "-o", "o.onnx"]), ("bench", ["bench", "--runs", 1])],
)
def test_json_reports_keep_every_field(name, command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(fix(V1 / "kernel.onnx", strategy="explicit"), tmp_path / "m.onnx")
    today = json.loads(cli(*command, "m.onnx", "--json").out)
    stored = json.loads((V1 / f"{name}.json").read_text())
    assert (today["format"], today["version"]) == (stored["format"], 1 + (name in DROPPED_IN_VERSION_2))
    assert {path.split(".")[1] for path in paths(stored) - paths(today)} <= {DROPPED_IN_VERSION_2.get(name)}
    latest = json.loads((V040 / f"{name}.json").read_text())
    assert {path for path in paths(latest) - paths(today) if ".placement." not in path} == set()


def test_the_report_on_files_keeps_every_field():
    report = check(V030 / "channels_last.onnx", V030 / "channels_last_reference.npz", minimum={"dice": 0.98})
    stored = json.loads((V030 / "check.json").read_text()) | {"before": None}  # A bundle has no row for stock.
    assert paths(stored) - paths(json.loads(report.to_json())) == {".first_divergent_layer"}


def test_model_from_stream():
    stored, runner = np.load(V040 / "stream_tensorflow.npz"), Runner(V040 / "stream.onnx", "cpu")
    assert_close(np.concatenate([runner.run(stored["x"])["y"], runner.flush()["y"]], 1), stored["y"])


def test_model_with_a_normalisation_record():
    stored = np.load(V040 / "normalized_tensorflow.npz")
    assert_close(predict(V040 / "normalized.onnx", stored["x"])["y"], stored["y"])
    assert check(V040 / "normalized.onnx", V040 / "normalized_reference.npz").passed
