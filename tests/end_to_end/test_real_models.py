"""Published models, from the folder that CTPAD_MODELS names. They are not in the repository."""

import json
import shlex

import numpy as np
import onnx
import pytest

from support import SHAPE_ARITHMETIC, STRATEGIES, assert_close, assert_safe_for_cuda, ops, run, stream
from tf2onnx_ctpad import check, convert, fix


def blob(*sizes):
    """A textured ball inside a bright shell. Noise alone gives these networks an empty mask."""
    radius = np.sqrt(sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, size) for size in sizes))))
    ball = (radius < 0.5) * (0.4 + 0.1 * np.random.default_rng(0).random(sizes))
    return (ball + 0.9 * (abs(radius - 0.6) < 0.04)).astype(np.float32)


@pytest.mark.sweep
def test_deepbrain(models, cli, tmp_path, library):
    folder, data, bundle = models / "deepbrain", tmp_path / "head.npy", tmp_path / "reference.npz"
    np.save(data, blob(128, 128, 128)[None, ..., None])
    flags = ["--inputs", "img:0,training:0", "--outputs", "prob:0"]
    checking = ["--data", data, "--no-before", "--json"]
    result = cli(
        "convert",
        folder / "graph_v2.pb",
        "-o",
        tmp_path / "ours.onnx",
        *flags,
        "--check",
        *checking,
        "--save-reference",
        bundle,
    )
    report = json.loads(result.out)
    assert (result.code, report["warnings"]) == (0, []) and report["after"]["max_error"] < 1e-4
    assert_safe_for_cuda(onnx.load(tmp_path / "ours.onnx"))

    result = cli("check", folder / "graph_v2.stock.onnx", folder / "graph_v2.pb", *checking)
    report = json.loads(result.out)
    assert (result.code, report["first_divergent_op"]) == (1, "conv3d_transpose/conv3d_transpose")
    assert report["after"]["max_error"] > 0.99

    stored, feed = np.load(bundle), {"img:0": np.load(data), "training:0": np.array(False)}
    for strategy, registered in (("crop", None), ("kernel", None), ("kernel", library)):
        repaired = fix(folder / "graph_v2.stock.onnx", strategy=strategy, verify=False)
        assert_close(run(repaired, library=registered, **feed), stored["trial0_output0"], 1e-4)


@pytest.mark.sweep
def test_the_advice_for_deepbrain_works_when_it_is_pasted(models, cli, refused, tmp_path):
    command = ["convert", models / "deepbrain" / "graph_v2.pb", "-o", tmp_path / "m.onnx"]
    result = cli(*command, *shlex.split("--" + refused(*command).rpartition(": --")[2]))
    assert result.code == 0 and "Verified" in result.out, result


@pytest.mark.parametrize(
    "name", ["prisma/prisma-net.tflite", "sleap/best_model.h5", "mediapipe_selfie/selfie_segmentation.tflite"]
)
def test_converts_from_the_command_line(name, models, cli, tmp_path, library):
    result = cli(
        "convert",
        models / name,
        "-o",
        tmp_path / "m.onnx",
        "--check",
        "--no-before",
        "--json",
        "--save-reference",
        tmp_path / "r.npz",
    )
    assert result.code == 0 and json.loads(result.out)["after"]["max_error"] < 1e-4
    assert "tf2onnx says" not in result.out + result.err
    assert_safe_for_cuda(onnx.load(tmp_path / "m.onnx"))
    with_op, x = fix(tmp_path / "m.onnx", strategy="kernel"), np.load(tmp_path / "r.npz")["trial0_input0"]
    assert check(with_op, tmp_path / "r.npz").passed
    assert_close(run(with_op, x), run(with_op, x, library), 1e-4)


def test_selfie_with_a_mask_that_is_not_empty(models, cli, tmp_path):
    rows, columns = np.ogrid[:256, :256]
    head, body = np.hypot(rows - 90, (columns - 128) * 1.25) < 55, np.hypot(rows - 270, columns - 128) < 125
    image = np.where(head[..., None], [0.85, 0.62, 0.5], np.where(body[..., None], [0.1, 0.15, 0.4], 0.9))
    np.save(tmp_path / "x.npy", image[None])
    source = models / "mediapipe_selfie/selfie_segmentation.tflite"
    checking = ["--check", "--data", tmp_path / "x.npy", "--atol", 1e-3, "--save-reference", tmp_path / "r.npz"]
    report = json.loads(cli("convert", source, *checking, "--json").out)
    assert report["passed"] and "Convolution2DTransposeBias" in report["before"]["error"]
    assert np.load(tmp_path / "r.npz")["trial0_output0"].max() > 0.1


def test_quantized_prisma(models, cli, tmp_path):
    """On this model, TFLite's optimised and reference kernels are themselves 6 steps apart."""
    checking = ["--check", "--no-before", "--provider", "cpu", "--atol", 6]
    result = cli("convert", models / "prisma/prisma_quant.tflite", "-o", tmp_path / "m.onnx", *checking)
    assert result.code == 0, result
    assert_safe_for_cuda(onnx.load(tmp_path / "m.onnx"))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_prisma_export_keeps_its_output(strategy, models, library):
    original, x = onnx.load(models / "prisma/prisma_nchw.onnx"), np.stack([blob(256, 256)] * 3)[None]
    repaired = fix(original, strategy=strategy)
    if strategy != "explicit":
        assert_safe_for_cuda(repaired)
    for registered in (None, library):
        assert_close(run(repaired, x, registered), run(original, x))


def test_lyra_follows_tflite_as_closely_as_its_own_kernels_follow_each_other(models, cli, tmp_path):
    tf = pytest.importorskip("tensorflow")
    source, output = models / "lyra/lyragan.tflite", tmp_path / "m.onnx"
    assert cli("convert", source, "-o", output).code == 0
    chunks = np.random.default_rng(0).standard_normal([50, 1, 1, 64]).astype(np.float32)

    def calls(kernels):
        interpreter = tf.lite.Interpreter(str(source), experimental_op_resolver_type=kernels)
        interpreter.allocate_tensors()
        for chunk in chunks:
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], chunk)
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    kinds = tf.lite.experimental.OpResolverType
    usual, reference = (np.array(list(calls(kind))) for kind in (kinds.BUILTIN, kinds.BUILTIN_REF))
    ours = np.array(list(stream(onnx.load(output), chunks)))
    forgetful = np.array([next(stream(onnx.load(output), [chunk])) for chunk in chunks])
    assert np.std(ours - usual) < np.std(reference - usual) < np.std(forgetful - usual)


def test_hifigan_is_lean_at_any_length(models, cli, tmp_path):
    source, output = models / "hifigan/hifigan_float16.tflite", tmp_path / "m.onnx"
    assert cli("convert", source, "-o", output, "--check", "--no-before").code == 0
    sizes = onnx.load(output).graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in sizes] == [1, 1, "length_x256"]
    assert len(ops(onnx.load(output))) < 100 and not SHAPE_ARITHMETIC & set(ops(onnx.load(output)))


@pytest.mark.parametrize("steps", [1, 8])
def test_hifigan_streams(models, steps):
    offline = convert.from_tflite(models / "hifigan/hifigan_float16.tflite", verify=False)[0]
    mel = np.float32(np.random.default_rng(0).normal(-4, 2, [1, 80, 30]))
    assert check(fix(offline, stream=steps), offline, data=mel, minimum={"snr": 100}).passed


def test_hifigan_at_a_pinned_length(models, cli, tmp_path):
    source, output = models / "hifigan/hifigan_float16.tflite", tmp_path / "m.onnx"
    result = cli("convert", source, "-o", output, "--inputs", "input[1,80,12]", "--check", "--no-before")
    assert result.code == 0, result
    assert not SHAPE_ARITHMETIC & set(ops(onnx.load(output)))
    assert_safe_for_cuda(onnx.load(output))
