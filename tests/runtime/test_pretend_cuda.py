"""Our CUDA branches on the real provider, with a cuDNN that only pretends. This is no GPU run: its values are wrong."""

import json
import os
import sys
import types

import onnx
import pytest

from lab.cases.onnx_layers import layer_model, random_array
from lab.gpu import pretend
from support import parsed_model
from tf2onnx_ctpad import CtpadWarning, audit, fix
from tf2onnx_ctpad.common import programs
from tf2onnx_ctpad.errors import summary
from tf2onnx_ctpad.load import startup
from tf2onnx_ctpad.passes.serving_record import RECORDABLE
from tf2onnx_ctpad.placement import probe
from tf2onnx_ctpad.runtime import availability

MODEL = layer_model([1, 2, "h", "w"], random_array([2, 3, 3, 3]), strides=[2, 2], pads=[0, 0, 1, 1])
COMMAND = "from tf2onnx_ctpad.cli.main import main; sys.exit(main())"


@pytest.fixture
def folder(null_libraries, tmp_path):
    onnx.save(fix(MODEL), tmp_path / "single.onnx")
    onnx.save(fix(MODEL, float16=True, float16_range=(-1, 1)), tmp_path / "half.onnx")
    return tmp_path


@pytest.mark.parametrize("name, engine", [("half", "tensor-core"), ("single", "plain")])
def test_a_float16_session_takes_tensor_cores(name, engine, folder):
    code = f"import numpy; serving.session('{name}.onnx', 'cuda').run(None, {{'x': numpy.ones((1, 2, 4, 4), 'f')}})"
    process, engines = pretend.run(code, folder)
    assert (process.returncode, engines) == (0, [engine]), process.stderr


def test_check_gets_to_its_end(folder):
    arguments = ["check", "single.onnx", "--onnx", "single.onnx", "--repeat", "2", "--json", "--html", "r.html"]
    process, engines = pretend.run(COMMAND, folder, *arguments)
    report = json.loads(process.stdout)
    assert (process.returncode, report["gpu"], report["passed"]) == (1, pretend.NAME, False) and engines
    row = report["after"]
    assert (row["error"], row["copies"], row["layers_off_gpu"]) == (None, 0, 0) and row["latency_ms"] > 0
    assert {node["provider"] for node in row["placement"]} == {availability.CUDA}


@pytest.mark.parametrize("flags, tf32, engine", [([], "1", "tensor-core"), (["--no-tf32"], "0", "plain")])
def test_bench_times_what_is_served(flags, tf32, engine, folder):
    arguments = ["bench", "single.onnx", "--runs", "2", "--json", "--atol", "1e30", *flags]  # the values are wrong
    arguments += [word for name in RECORDABLE for word in ("--option", f"{name}=0")]
    process, engines = pretend.run(COMMAND, folder, *arguments)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["options"] == {"cudnn_conv_algo_search": "EXHAUSTIVE", "use_tf32": tf32} | dict.fromkeys(
        RECORDABLE, "0"
    )
    assert engines[-1] == engine
    assert report["other_shapes"] != report["shapes"] and report["candidates"][0]["alternating_ms"]["median"] > 0


def test_the_probe_launches_one_of_onnxruntimes_own_kernels(folder):
    code = """
import numpy
from tf2onnx_ctpad.ir.model import OnnxModel
model, feed = availability.probe_model("ConvTranspose"), {"x": numpy.ones((1, 1, 1, 1), "f")}
print([node.op for node in sessions.real_placement(OnnxModel(model), sessions.SessionSettings("cuda"), feed)])
print(availability._computes_on_cuda(model))
"""
    assert pretend.run(code, folder)[0].stdout.split("\n")[:2] == ["['ConvTranspose', 'Relu']", "False"]


@pytest.mark.parametrize(
    "log, expected",
    [
        ('depends on "cudnn64_9.dll" which is missing.\r\n'.encode("utf-16-le"), 'Run: pip install "onnxruntime-gpu['),
        (b"CUDA error: no kernel image is available for execution on the device", "has no code for this GPU"),
    ],
)
def test_the_cause_is_read_from_the_log(log, expected, null_libraries, monkeypatch):
    def failing(op_type):
        os.write(2, log)
        raise RuntimeError("it failed")

    monkeypatch.setattr(availability, "gpu_name", lambda: "a driver")
    monkeypatch.setattr(availability, "_computes_on_cuda", failing)
    problem = availability.cuda_problem.__wrapped__()
    assert expected in problem and "'" not in problem


def test_placement_is_read_from_a_log_in_utf_16(null_libraries, monkeypatch):
    real = probe._read

    def as_on_windows(path, *rest):
        log = path.with_suffix(".log")
        log.write_bytes(log.read_text().replace("\n", "\r\n").encode("utf-16-le"))
        return real(path, *rest)

    monkeypatch.setattr(probe, "_read", as_on_windows)
    placement = audit(parsed_model("a = Relu(x) b = Atan(a) y = Relu(b)"), placement=True).placement
    assert [(cause.op, "no kernel" in cause.reason) for cause in placement.on_cpu] == [("Atan", True)]


def test_a_remedy_is_quoted_for_cmd_exe(monkeypatch):
    monkeypatch.setattr(programs, "sys", types.SimpleNamespace(platform="win32"))
    assert programs.shell_word(r"C:\My models\m.onnx") == r'"C:\My models\m.onnx"'


def test_a_missing_cuda_library_is_named(null_libraries, monkeypatch):
    if availability.gpu_name():
        pytest.skip("this needs a machine without CUDA's libraries")
    monkeypatch.setattr(availability, "gpu_name", lambda: "a driver")
    problem = availability.cuda_problem.__wrapped__()
    assert ".so" in problem and "onnxruntime-gpu[cuda,cudnn]" in problem


def test_a_cuda_error_keeps_its_cause():
    error = Exception(f"Status Message: /src/cuda_call.cc:123 {'std::conditional_t<THRW> ' * 40} CUDNN failure 4000")
    assert summary(error).endswith("CUDNN failure 4000") and len(summary(Exception("word " * 200))) < 410


@pytest.mark.parametrize("has_started, grows", [(False, False), (True, False), (True, True)])
def test_tensorflow_is_kept_from_taking_the_gpu(has_started, grows, monkeypatch, recwarn):
    """TensorFlow is a mock here, since the real one finds no GPU."""
    Space, seen = types.SimpleNamespace, []
    config = Space(
        get_visible_devices=lambda kind: ["gpu"],
        get_logical_device_configuration=lambda gpu: None,
        experimental=Space(get_memory_growth=lambda gpu: grows),
    )
    context = Space(_initialized=has_started, ensure_initialized=lambda: seen.append(os.environ[startup._GROWTH]))
    monkeypatch.setitem(sys.modules, "tensorflow", Space(config=config))
    monkeypatch.setitem(sys.modules, "tensorflow.python.eager.context", Space(context=lambda: context))
    monkeypatch.setattr(startup, "_started_by_us", startup.threading.Event())
    monkeypatch.delenv(startup._GROWTH, raising=False)
    startup.leave_gpu_memory_free()
    assert seen == ([] if has_started else ["true"]) and startup._GROWTH not in os.environ
    assert [item.category for item in recwarn] == ([CtpadWarning] if has_started and not grows else [])
