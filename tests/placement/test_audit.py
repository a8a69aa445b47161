import json
import shlex

import onnx
import pytest

from lab.cases.onnx_layers import layer_model, random_array
from tf2onnx_ctpad import audit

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
