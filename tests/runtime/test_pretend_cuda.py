"""Our CUDA branches on the real provider, with a cuDNN that only pretends. This is no GPU run: its values are wrong."""

import json
import os
import sys
import types

import onnx
import pytest

from lab.cases.onnx_layers import layer_model, random_array
from lab.gpu import gpu_cases, pretend
from support import run
from tf2onnx_ctpad import CtpadWarning, fix
from tf2onnx_ctpad.errors import summary
from tf2onnx_ctpad.runtime import sessions
from tf2onnx_ctpad.sources import startup

MODEL = layer_model([1, 2, "h", "w"], random_array([2, 3, 3, 3]), strides=[2, 2], pads=[0, 0, 1, 1])
COMMAND = "from tf2onnx_ctpad.cli.main import main; sys.exit(main())"


@pytest.fixture
def folder(null_libraries, tmp_path):
    onnx.save(fix(MODEL), tmp_path / "single.onnx")
    onnx.save(fix(MODEL, float16=True), tmp_path / "half.onnx")
    return tmp_path


@pytest.mark.parametrize("name, engine", [("half", "tensor-core"), ("single", "plain")])
def test_a_float16_session_takes_tensor_cores(name, engine, folder):
    code = f"import numpy; sessions.session('{name}.onnx', 'cuda').run(None, {{'x': numpy.ones((1, 2, 4, 4), 'f')}})"
    process, engines = pretend.run(code, folder)
    assert (process.returncode, engines) == (0, [engine]), process.stderr


def test_check_gets_to_its_end(folder):
    arguments = ["check", "single.onnx", "--onnx", "single.onnx", "--repeat", "2", "--json", "--html", "r.html"]
    process, engines = pretend.run(COMMAND, folder, *arguments)
    report = json.loads(process.stdout)
    assert (process.returncode, report["gpu"], report["passed"]) == (1, pretend.NAME, False) and engines
    row = report["after"]
    assert (row["error"], row["copies"], row["layers_off_gpu"]) == (None, 0, 0) and row["latency_ms"] > 0
    assert {node["provider"] for node in row["placement"]} == {sessions.CUDA}


@pytest.mark.parametrize("flags, tf32, engine", [([], "1", "tensor-core"), (["--no-tf32"], "0", "plain")])
def test_bench_times_what_is_served(flags, tf32, engine, folder):
    arguments = ["bench", "single.onnx", "--runs", "2", "--json", "--atol", "1e30", *flags]  # the values are wrong
    process, engines = pretend.run(COMMAND, folder, *arguments)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["options"] == {"cudnn_conv_algo_search": "EXHAUSTIVE", "use_tf32": tf32} and engines[-1] == engine
    assert report["other_shapes"] != report["shapes"] and report["variants"][0]["alternating_ms"]["median"] > 0


def test_the_gpu_check_gets_to_its_end(folder, library):
    x = random_array([1, 2, 4, 4])
    models = {"crop": fix(MODEL).SerializeToString(), "stock": MODEL.SerializeToString()}
    gpu_cases.save([gpu_cases.Case("net", {"x": x, "expected": run(MODEL, x)}, models, 1e-4, True)], folder / "b.zip")
    code = "from lab.gpu import gpu_check\n"
    code += f"gpu_check.kernel_library = lambda cpu_only: gpu_check.Path('{library}')\n"  # nvcc has its own step
    code += "sys.exit(gpu_check.main())"
    process, _ = pretend.run(code, folder, "run", "b.zip", "--engine", "onnxruntime", "--runs", "1")
    failures = [line for line in process.stdout.splitlines() if line.startswith("FAILED")]
    assert process.returncode == 1 and len(failures) == 3 and "| net |" in process.stdout, process.stderr
    assert all("relative error" in line and ";" not in line for line in failures)


def test_a_missing_cuda_library_is_named(null_libraries, monkeypatch):
    if sessions.gpu_name():
        pytest.skip("this needs a machine without CUDA's libraries")
    monkeypatch.setattr(sessions, "gpu_name", lambda: "a driver")
    problem = sessions.cuda_problem.__wrapped__()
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
