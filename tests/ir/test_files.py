"""External data, bad input, and destinations that fail."""

import errno
import os
import signal

import onnx
import pytest
from onnx import helper

from lab.cases.onnx_layers import layer_model, make_model, random_array
from support import STRATEGIES, assert_close, run
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.ir import external, storage

X = random_array([1, 8, 3, 4])
MODEL = layer_model(X.shape, random_array([8, 8, 3, 3], 1), random_array([8], 2), strides=[2, 2], pads=[0, 0, 1, 1])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in" / "m.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load_from_string(MODEL.SerializeToString()),
        str(path),
        save_as_external_data=True,
        location="w.bin",
        size_threshold=0,
    )
    return path


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("output", ["in/m.onnx", "in/new.onnx", "else where/né.onnx"])
def test_external_data(source, strategy, output, cli, tmp_path):
    weights, target = (source.parent / "w.bin").read_bytes(), tmp_path / output
    assert cli("fix", source, "-o", target, "--strategy", strategy).code == 0
    assert (source.parent / "w.bin").read_bytes() == weights
    after_once = contents(tmp_path)
    assert cli("fix", source, "-o", target, "--strategy", strategy).code == 0
    assert contents(tmp_path) == after_once
    if target != source:
        (source.parent / "w.bin").unlink()
    assert_close(run(onnx.load(target), X), run(MODEL, X))


def test_crop_and_audit_never_load_weights(source, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(external, "to_array", lambda *_: pytest.fail("a weight was loaded"))
    assert cli("fix", source, "-o", tmp_path / "out.onnx").code == 0
    assert cli("audit", tmp_path / "out.onnx").code == 0


def test_an_earlier_outputs_weights_are_not_overwritten(source, cli, tmp_path):
    cli("fix", source, "-o", tmp_path / "out.onnx")
    (tmp_path / "kept.onnx").write_bytes((tmp_path / "out.onnx").read_bytes())
    cli("fix", source, "-o", tmp_path / "out.onnx", "--strategy", "grow")
    for name in ("kept.onnx", "out.onnx"):
        assert_close(run(onnx.load(tmp_path / name), X), run(MODEL, X))


def test_weights_that_outgrow_a_protobuf_move_out(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_PROTOBUF_LIMIT", 3000)
    onnx.save(MODEL, tmp_path / "m.onnx")
    assert cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "m.onnx", "--strategy", "grow").code == 0
    assert (tmp_path / "m.onnx").stat().st_size < 1000
    assert_close(run(onnx.load(tmp_path / "m.onnx"), X), run(MODEL, X))


def test_api_with_a_path_or_unloaded_weights(source):
    assert_close(run(fix(source, strategy="grow"), X), run(MODEL, X))
    assert fix(onnx.load(source, load_external_data=False), strategy="grow").graph.node[-1].op_type == "Slice"


def nested(depth):
    model = make_model([], {"x": [1]}, {"y": 1}, {})
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If", input=["x"], output=["y"]).attribute.add(name="then_branch", type=5).g
    graph.name = "innermost"
    return model.SerializeToString()


def recursive():
    call = helper.make_node("F", ["x"], ["y"], domain="local")
    model = make_model([call], {"x": [1]}, {"y": 1}, {})
    body = [call, helper.make_node("ConvTranspose", ["x", "x"], ["z"])]
    model.functions.append(helper.make_function("local", "F", ["x"], ["y"], body, list(model.opset_import)))
    return model.SerializeToString()


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (MODEL.SerializeToString()[:500], "cut off"),
        (MODEL.SerializeToString()[:-6], "cut off"),
        (b"hello, world\n", "not ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n", "git lfs pull"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "tf2onnx-ctpad convert"),
        (b"\x89HDF\r\n\x1a\n", "tf2onnx-ctpad convert"),
        (b"\n\x10\n\x01x\x12\x0bPlaceholder", "tf2onnx-ctpad convert"),
        (nested(31), "limit of 30"),
        (nested(32), "limit of 30"),
        (recursive(), "limit of 30"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_bad_files(content, message, refused, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before = contents(tmp_path)
    assert message in refused("audit", tmp_path / "m.onnx")
    assert message in refused("fix", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx")
    assert contents(tmp_path) == before


def test_nesting_up_to_the_limit_is_taken(cli, tmp_path):
    (tmp_path / "m.onnx").write_bytes(nested(30))
    assert cli("audit", tmp_path / "m.onnx", "--quick").code == 0  # Its If has one branch, so it would not load.


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("location", "gone.bin", "is missing"),
        ("location", "../outside.bin", "outside the model's folder"),
        ("location", "{tmp}/outside.bin", "outside the model's folder"),
        ("location", "link.bin", "outside the model's folder"),
        ("offset", "99999", "cut off"),
        ("length", "many", "malformed"),
    ],
)
def test_bad_external_data(source, key, value, message, refused, tmp_path):
    (tmp_path / "outside.bin").write_bytes(bytes(9999))
    (source.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    model = onnx.load(source, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value.format(
        tmp=tmp_path
    )
    source.write_bytes(model.SerializeToString())
    assert message in refused("fix", source, "-o", tmp_path / "out.onnx")


def test_bad_paths(source, refused, tmp_path):
    assert "No such file" in refused("audit", tmp_path / "none.onnx")
    assert "directory" in refused("audit", tmp_path)
    assert "it is a folder" in refused("fix", source, "-o", tmp_path)
    assert "cannot write" in refused("fix", source, "-o", source / "below a file.onnx")
    assert "also reads" in refused("fix", source, "-o", source.parent / "w.bin")
    assert "also reads" in refused("check", source, "--onnx", source, "--html", source)


@pytest.mark.parametrize("failing_write", [1, 2], ids=["weights", "model"])
@pytest.mark.parametrize("event, code", [("full", 2), ("interrupt", 130), ("kill", 130)])
def test_a_failed_write_leaves_everything_as_it_was(source, event, code, failing_write, cli, tmp_path, monkeypatch):
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before, writes = contents(tmp_path), []

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) == failing_write and event == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if len(writes) == failing_write and event == "interrupt":
            raise KeyboardInterrupt
        if len(writes) == failing_write:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "fsync", fsync)
    result = cli("fix", source, "-o", tmp_path / "out.onnx")
    assert result.code == code and (event != "full" or "No space left" in result.err)
    assert contents(tmp_path) == before
