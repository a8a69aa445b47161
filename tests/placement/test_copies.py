"""`audit` of every node. The oracle is the profile of a run on the real provider, with a cuDNN that only pretends."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from lab.cases.onnx_layers import layer_model, random_array
from lab.gpu import pretend
from support import parsed_model, sampled
from tf2onnx_ctpad import audit, check, fix
from tf2onnx_ctpad.placement import null_cuda, probe

pytestmark = pytest.mark.usefixtures("null_libraries")


parsed = partial(parsed_model, inputs="float[N,2,4,4] x")
ATAN = parsed("a = Relu(x) b = Atan(a) y = Relu(b)")


def profiled_copies(folder, shape):
    code = f"""
import json, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.enable_profiling = True
providers = ["CUDAExecutionProvider"]
session = onnxruntime.InferenceSession("m.onnx", options, providers)
session.run(None, {{"x": numpy.zeros({shape}, "f")}})
events = [event for event in json.load(open(session.end_profiling())) if event["name"].endswith("_kernel_time")]
print([int(event["args"]["output_size"]) for event in events if event["args"]["op_name"].startswith("Memcpy")])
"""
    process, _ = pretend.run(code, folder)
    assert process.returncode == 0, process.stderr
    return sorted(json.loads(process.stdout))


def logged_copies(folder):
    code = "import onnxruntime; options = onnxruntime.SessionOptions(); options.log_severity_level = 1\n"
    code += "onnxruntime.InferenceSession('m.onnx', options, ['CUDAExecutionProvider'])"
    process, _ = pretend.run(code, folder)
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stderr.count("Add Memcpy")


def test_each_copy_has_its_bytes_cause_and_remedy(cli, tmp_path):
    onnx.save(ATAN, tmp_path / "m.onnx")
    result = cli("audit", tmp_path / "m.onnx", "--json")
    report = json.loads(result.out)
    placement = report["placement"]
    assert (result.code, report["ok"], placement["copies"]) == (0, True, 2)
    assert [item["bytes"] for item in placement["transfers"]] == profiled_copies(tmp_path, [1, 2, 4, 4])
    assert [(item["direction"], item["cause"]["node"]) for item in placement["transfers"]] == [
        ("to host", "b"),
        ("to GPU", "b"),
    ]
    (finding,) = report["findings"]
    assert (finding["kind"], finding["severity"]) == ("copy", "warning") and "no kernel" in finding["message"]
    text = cli("audit", tmp_path / "m.onnx").out
    assert "Nothing to fix" not in text and "128 bytes" in text and (placement["gpu"] or "no GPU ran") in text


def test_a_quantized_model_and_that_the_remedy_works(tmp_path):
    model = fix(
        layer_model([1, 2, 4, 4], random_array([2, 2, 3, 3]), random_array([2]), strides=[2, 2], pads=[0, 0, 1, 1])
    )
    onnx.save(model, tmp_path / "float.onnx")

    feeds = iter([{"x": random_array([1, 2, 4, 4])}])
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "m.onnx", reader)
    report = audit(tmp_path / "m.onnx", placement=True)
    assert sorted(item.bytes for item in report.placement.transfers) == profiled_copies(tmp_path, [1, 2, 4, 4]) != []
    entry = "session.disable_quant_qdq"
    (advice,) = [finding for finding in report.findings if finding.kind == "quantized"]
    assert entry in advice.remedy and "copies to 0" in advice.message
    assert audit(fix(tmp_path / "m.onnx"), placement=True, options={entry: 1}).findings == ()
    arguments = ["check", "m.onnx", "m.onnx", "--no-before", "--json"]  # On CUDA, it reads the profile of our session.
    process, _ = pretend.run("from tf2onnx_ctpad.cli.main import main; main()", tmp_path, *arguments)
    assert json.loads(process.stdout)["after"]["copies"] == 0


def test_subgraphs_and_names_that_look_like_the_log():
    branch = "t() => (float[] o) { p = Relu(x) q = Tan(p) o = Relu(q) }"
    model = parsed(
        f"y = If(c) <then_branch = {branch}, else_branch = e() => (float[] n) {{ n = Neg(x) }}>",
        inputs="float[3] x, bool c",
    )
    model.graph.node[0].name = "ctpad1node\nAll nodes placed on [CPUExecutionProvider]"
    placement = audit(model, placement=True).placement
    assert [(item.cause.node, item.bytes) for item in placement.transfers] == [("q", 12)] * 2
    assert placement.transfers[0].cause.place == f"{model.graph.node[0].name}.then_branch"


def test_shape_arithmetic_is_counted_unless_the_gpu_needs_it():
    quiet = audit(parsed("s = Shape(x) d = Add(s, s) h = Sub(d, s) r = Relu(x) y = Reshape(r, h)"), placement=True)
    assert (quiet.placement.copies, quiet.placement.shape_nodes, quiet.findings) == (0, 2, ())
    loud = audit(parsed("s = Shape(x) f = Cast<to=1>(s) r = Relu(x) y = Mul(r, f)"), placement=True)
    assert loud.placement.copies == 1 and "pin the input to your own size" in loud.findings[0].remedy


def test_a_node_on_the_cpu_that_causes_no_copy_is_still_named():
    report = audit(parsed("y = Atan(x)"), placement=True)
    assert report.placement.copies == 0 and [item.kind for item in report.findings] == ["on-cpu"]


@pytest.mark.parametrize("op, gates", [("LSTM", 4), ("GRU", 3)])
def test_recurrent_models_load(op, gates):
    extra = ", linear_before_reset = 1" if op == "GRU" else ""
    model = parsed(f"a = Relu(x) b = {op}<hidden_size = 3{extra}>(a, w, r) y = Relu(b)", inputs="float[5,1,2] x")
    for name, width in (("w", 2), ("r", 3)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random_array([1, gates * 3, width]), name))
    assert audit(model, placement=True).placement.copies == 0


def test_a_model_that_the_provider_refuses_is_a_finding():
    report = audit(parsed("y = NoSuchOp(x)"), placement=True)
    assert [item.kind for item in report.findings] == ["does-not-load"] and "NoSuchOp" in report.findings[0].message


@pytest.mark.parametrize(
    "name", sampled(["LSTM", "MultiHeadAttention", "GRU", "Equalization", "CategoryEncoding", "soft_shrink"], 2)
)
def test_layers_of_the_keras_catalogue(name, tmp_path):
    from lab.cases import keras_catalogue
    from tf2onnx_ctpad import convert

    source, _ = keras_catalogue.build(name, is_fixed=False)
    for float16 in (False, True):
        model = convert.from_keras(
            source,
            verify=False,
            float16=float16,
            float16_range=(-1, 1) if float16 else None,
            output_path=tmp_path / "m.onnx",
        )[0]
        assert audit(model, placement=True).placement.copies == logged_copies(tmp_path)


def test_external_weights(tmp_path):
    model = layer_model([1, 8, 4, 4], random_array([8, 8, 3, 3]), pads=[0, 0, 1, 1])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    report = audit(tmp_path / "m.onnx", placement=True)
    assert [item.op for item in report.placement.on_cpu] == ["ConvTranspose"]
    assert report.layers[0].transfer_bytes == report.placement.copies == 0  # it is the whole model


def test_the_gate_and_several_files(cli, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(ATAN, "a.onnx")
    onnx.save(parsed("y = Relu(x)"), "b.onnx")
    assert [cli("audit", "b.onnx", "a.onnx", "--max-copies", limit).code for limit in (1, 2)] == [1, 0]
    result = cli("audit", "a.onnx", "missing.onnx", "b.onnx", "--json")
    assert [(item["model"], item["placement"]["copies"]) for item in json.loads(result.out)] == [
        ("a.onnx", 2),
        ("b.onnx", 0),
    ]
    assert result.code == 2 and "missing.onnx" in result.err
    assert "--quick" in refused("audit", "a.onnx", "--quick", "--max-copies", 0)
    monkeypatch.setattr(probe, "ask", None)
    assert "Only the transposed convolutions were judged" in cli("audit", "a.onnx", "--quick").out


@pytest.mark.parametrize("missing", ["provider", "compiler"])
def test_where_it_cannot_ask(missing, cli, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(probe.availability, "gpu_name", lambda: None)
    if missing == "provider":
        monkeypatch.setattr(null_cuda, "provider_file", lambda: None)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CTPAD_CACHE", str(tmp_path))
    onnx.save(ATAN, tmp_path / "m.onnx")
    advice = "onnxruntime-gpu" if missing == "provider" else "Install gcc"
    result = cli("audit", tmp_path / "m.onnx")
    assert result.code == 0 and "Only the transposed" in result.out and advice in result.out
    assert advice in refused("audit", tmp_path / "m.onnx", "--max-copies", 9)


def test_check_shows_copies_before_and_after(cli, tmp_path):
    model = parsed("a = Relu(x) b = ConvTranspose<pads = [0, 0, 1, 1]>(a, w) y = Relu(b)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, 2, 3, 3), "f"), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    report = json.loads(cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--check", "--json").out)
    assert (report["before"]["copies"], report["after"]["copies"]) == (2, 0)
    if report["provider"] == "cpu":
        assert "CUDA was not used: " in " ".join(check(model, model).setting())
        assert check(model, model, provider="cpu").why_cpu is None
