import json
import shlex
from pathlib import Path

import onnx
import pytest

from lab.cases.onnx_layers import layer_model, random_array
from support import parsed_model
from tf2onnx_ctpad import audit, fix

W, SHAPE = random_array([2, 3, 3, 3]), [1, 2, 3, 4]


def model(producer="other", shape=SHAPE, weights=W, imports=None, **options):
    result = layer_model(shape, weights, strides=[2, 2], **options)
    result.producer_name = producer
    if imports:
        result.opset_import.add(domain=imports, version=1)
    return result


CASES = {
    "symmetric": (model(pads=[1] * 4), []),
    "asymmetric": (model(pads=[0, 0, 1, 1]), ["off-gpu"]),
    "odd SAME": (model(auto_pad="SAME_UPPER"), ["off-gpu", "release-dependent"]),
    "even SAME": (model(weights=W[..., :2, :2], auto_pad="SAME_UPPER"), ["off-gpu"]),
    "output_shape": (model(output_shape=[6, 8]), ["off-gpu"]),
    "wrong side": (model("tf2onnx", output_shape=[6, 8]), ["wrong-side", "off-gpu"]),
    "maybe wrong side": (model("tf2onnx", [1, 2, "h", "w"], output_shape=[6, 8]), ["wrong-side", "off-gpu"]),
    "even output_shape": (model("tf2onnx", output_shape=[5, 7]), ["off-gpu"]),
    "negative": (model(pads=[-1] * 4), ["negative-pads"]),
    "output_padding": (model(output_padding=[2, 2]), ["output-padding"]),
    "leftover": (model(imports="ctpad"), ["leftover-import"]),
}


@pytest.mark.parametrize("name", CASES)
def test_findings_and_that_their_remedy_works(name, cli, tmp_path, monkeypatch):
    proto, kinds = CASES[name]
    monkeypatch.chdir(tmp_path)
    onnx.save(proto, "my model.onnx")
    result = cli("audit", "my model.onnx", "--json")
    findings = json.loads(result.out)["findings"]
    assert ([finding["kind"] for finding in findings], result.code) == (kinds, int(bool(kinds)))
    for finding in findings:
        command = finding["remedy"].partition("tf2onnx-ctpad fix")[2].partition(" (or")[0]
        assert cli("fix", *shlex.split(command)).code == 0
        assert cli("audit", "fixed.onnx").code == 0


def test_a_new_opset_alone_is_only_a_warning():
    report = audit(model(opset=22))
    assert report.ok and [(item.kind, item.severity) for item in report.findings] == [("new-opset", "warning")]


@pytest.mark.parametrize(
    "op, opset, release",
    [
        ("Pad", 17, None),
        ("Pad", 18, "1.17"),
        ("Pad", 19, "1.23"),
        ("Equal", 19, "1.26"),
        ("Transpose", 20, None),
        ("Transpose", 21, "1.23"),
        ("MaxPool", 22, "1.32"),
    ],
)
def test_opset_table(op, opset, release):
    proto = model(opset=opset)
    proto.graph.node.append(onnx.helper.make_node(op, ["y"], ["unread"]))
    text = " ".join(finding.message for finding in audit(proto).findings)
    assert f"{op} up to {release}" in text if release else f" {op} up to" not in text


def test_four_spatial_axes_are_an_error_but_on_the_cpu():
    model = layer_model([1, 2, 2, 2, 2, 2], random_array([2, 1, 2, 2, 2, 2]))
    report = audit(model)
    assert not report.ok and [item.kind for item in report.findings] == ["four-axes"] and not report.layers[0].on_gpu
    assert audit(model, target="cpu").ok


@pytest.mark.parametrize("asks", [False, True], ids=["on the CPU", "on CUDA"])
def test_a_model_that_does_not_load_is_an_error_unless_it_lacks_only_a_custom_op(asks, request, cli, tmp_path):
    if asks:
        request.getfixturevalue("monkeypatch").undo()
        request.getfixturevalue("null_libraries")
    unknown, invalid, custom = (parsed_model(f"y = {op}(x)") for op in ("TFL_Unknown", "Not", "acme.Blur"))
    custom.opset_import.add(domain="acme", version=1)
    for model, flags, code in ((unknown, ["--quick"], 1), (unknown, [], 1), (invalid, [], 1), (custom, [], 0)):
        onnx.save(model, tmp_path / "m.onnx")
        result = cli("audit", tmp_path / "m.onnx", "--json", *flags)
        assert result.code == code
        assert [item["kind"] for item in json.loads(result.out)["findings"]] == ["does-not-load"]


def test_output_shape_claims_no_copy():
    assert audit(model(output_shape=[6, 8])).layers[0].transfer_bytes == 0


def test_a_kernel_file_of_the_first_release_is_warned_of_and_mended():
    old = Path(__file__).parents[1] / "data" / "v1" / "kernel.onnx"
    assert audit(old).ok and [item.kind for item in audit(old).findings] == ["old-kernel"]
    assert audit(fix(old, strategy="kernel")).findings == ()


def test_pads_and_bytes():
    (layer,) = audit(model(auto_pad="SAME_LOWER")).layers
    assert (layer.name, layer.place, layer.pads, layer.on_gpu) == ("layer", "main graph", [1, 1, 0, 0], False)
    assert layer.transfer_bytes == 4 * (2 * 3 * 4 + 3 * 6 * 8)
    assert audit(model(shape=[1, 2, "h", "w"], pads=[0, 0, 1, 1])).layers[0].transfer_bytes is None


def test_names_stay_plain_text(cli, tmp_path):
    proto = model(pads=[0, 0, 1, 1])
    proto.graph.node[0].name = "[bold red]:smile:\x1b[2J[/oops]"
    onnx.save(proto, tmp_path / "m.onnx")
    for result in (cli("audit", tmp_path / "m.onnx"), cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx")):
        assert "[bold red]:smile:\\x1b[2J[/oops]" in result.out and "\x1b" not in result.out
