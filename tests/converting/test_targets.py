"""Targets, and the record of one in a file. Counts and placements come from the real provider, without a GPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf

from lab.cases import audio
from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.onnx_layers import random_array
from lab.gpu import pretend, work
from support import assert_close, attributes, nodes, open_session, ops, run, sampled
from tf2onnx_ctpad import CtpadError, CtpadWarning, Runner, audit, check, convert, first_state, fix, session
from tf2onnx_ctpad.cli.demo_networks import generator, unet
from tf_support import agree, converted, up

V1 = Path(__file__).parents[1] / "data" / "v1"
KEY = "tf2onnx_ctpad.serving"
TENSOR_CORES = {"prefer_nhwc": "1", "fuse_conv_bias": "1"}


def record(model):
    return json.loads({item.key: item.value for item in model.metadata_props}[KEY])


@pytest.fixture(scope="module")
def small_unet():
    return converted(unet((None, None), width=4, depth=2, channels=3), [None, None, None, 3], target="cuda-nhwc")


@pytest.mark.parametrize("name", sampled(["convnext_decoder", "upsampling_unet", "vocoder", "upsampling_unet_3d"], 2))
def test_channels_last_is_right_and_less_work(name, null_libraries, tmp_path):
    source, shape = keras_decoder(name), DECODERS[name][1]
    plain = convert.from_keras(source, verify=False, output_path=tmp_path / "plain.onnx")[0]
    direct = convert.from_keras(source, target="cuda-nhwc", verify=False, output_path=tmp_path / "direct.onnx")[0]
    onnx.save(fixed := fix(plain, target="cuda-nhwc", verify=False), tmp_path / "fixed.onnx")
    x = random_array([2, *(size // 4 for size in shape[1:-1]), shape[-1]])
    for model in (direct, fixed, fix(direct, target="cuda", verify=False)):
        assert_close(run(model, x), source(x), 1e-4)
    assert record(direct) == record(fixed) == {"version": 1, "target": "cuda-nhwc", "options": TENSOR_CORES}
    assert "Slice" not in ops(direct) and audit(direct).findings == ()
    before, *after = work.count([(tmp_path / f"{stem}.onnx", shape) for stem in ("plain", "direct", "fixed")])
    assert after[0].transposes == 0
    for item in after:
        assert item.copies == 0 and item.launches < 0.77 * before.launches and item.bytes < 0.8 * before.bytes


def test_no_transpose_is_left_behind_a_dense_layer_or_around_a_resize(place):
    def body(z):
        grown = tf.keras.layers.UpSampling2D()(net(z))
        return tf.nn.conv2d(grown, random_array([1, 1, 3, 2]), 1, "SAME")

    net = generator(2)
    direct = agree(body, [None, 100], [2, 100], target="cuda-nhwc")
    fixed = fix(converted(body, [None, 100]), target="cuda-nhwc")
    assert fix(fixed, target="cuda-nhwc") == fixed
    assert ["Transpose" in answer.op_types(on_cpu=False) for answer in place(direct, fixed)] == [False, False]


def test_a_network_that_would_lose_records_the_defaults():
    with pytest.warns(CtpadWarning, match="The file records the default options"):
        model = convert.from_keras(keras_decoder("instance_unet_3d"), target="cuda-nhwc", verify=False)[0]
    assert record(model)["options"] == {}


def test_a_computed_size_gains_no_copy(place):
    def body(x):
        return tf.image.resize(up(x), tf.shape(x)[1:3] * 3 // 2)

    with pytest.warns(CtpadWarning, match="sizes that it computes"):
        model = converted(body, [None, None, None, 2], target="cuda-nhwc")
    assert place(model)[0].copies == 0


def test_the_recorded_options_are_used_unless_told_otherwise(small_unet, null_libraries, tmp_path):
    onnx.save(small_unet, tmp_path / "m.onnx")
    code = """
import tf2onnx_ctpad as c
for opened in c.session("m.onnx"), c.Runner("m.onnx")._model.session, c.session("m.onnx", options={"prefer_nhwc": 0}):
    options = opened.get_provider_options()["CUDAExecutionProvider"]
    print(options["prefer_nhwc"], options["fuse_conv_bias"])
"""
    assert pretend.run(code, tmp_path)[0].stdout.split() == list("111101")
    assert audit(small_unet).options == check(small_unet, small_unet, before=False).options == TENSOR_CORES
    assert audit(small_unet, options={"prefer_nhwc": 0}).options["prefer_nhwc"] == "0"
    assert audit(small_unet, target="cuda").options == {}


def test_bench_starts_from_the_record_and_records_its_winner(small_unet, null_libraries, tmp_path):
    onnx.save(small_unet, tmp_path / "m.onnx")
    flags = ["-o", "best.onnx", "--runs", "2", "--json", "--atol", "1e30", "--option", "enable_cuda_graph=0"]
    code = "from tf2onnx_ctpad.cli.main import main; sys.exit(main())"
    report = json.loads(pretend.run(code, tmp_path, "bench", "m.onnx", *flags)[0].stdout)
    assert TENSOR_CORES.items() <= report["options"].items()
    timed = [item for item in report["candidates"] if item["agrees"] and item["timing_ms"]]
    served = TENSOR_CORES | min(timed, key=lambda item: item["timing_ms"]["median"])["options"]
    assert record(onnx.load(tmp_path / "best.onnx"))["options"] == {k: v for k, v in served.items() if v == "1"}


@pytest.mark.parametrize(
    "text",
    [
        "not JSON",
        '{"version": 2, "target": "cuda", "options": {}}',
        '{"version": 1, "target": [], "options": {}}',
        '{"version": 1, "target": "cuda", "options": {"user_compute_stream": "1"}}',
    ],
)
def test_a_record_that_cannot_be_read_is_ignored(text):
    model = converted(up, [1, 3, 3, 2])
    onnx.helper.set_model_props(model, {KEY: text})
    with pytest.warns(CtpadWarning, match="cannot be read"):
        assert audit(model).options == {}


@pytest.mark.parametrize("plugin", [False, True])
def test_tensorrt_gets_the_pads_as_they_are(plugin):
    model = agree(up, [None, None, None, 2], [1, 3, 4, 2], target=["tensorrt"], plugin=plugin)
    assert ops(model) == ["Transpose", "ConvTranspose", "Transpose"]
    assert attributes(model.graph.node[1])["pads"] == [0, 0, 1, 1]
    assert audit(model).ok and fix(model) == model
    assert not audit(model, target="cuda").ok and audit(fix(model, target="cuda")).ok


def test_a_given_strategy_overrides_the_targets_and_stocks_targets_still_work():
    assert "Slice" in ops(converted(up, [1, 3, 3, 2], target="tensorrt", strategy="crop"))
    assert record(converted(up, [1, 3, 3, 2], target=["rs6"]))["target"] == "cuda"
    with pytest.raises(CtpadError, match="one target"):
        converted(up, [1, 3, 3, 2], target=["cuda", "tensorrt"])


@pytest.mark.parametrize("target", ["cuda", "cuda-nhwc", "tensorrt", "cpu"])
@pytest.mark.filterwarnings("ignore:this network loses")
def test_state_is_required_for_every_target(target):
    source = audio.streaming_vocoder()
    model = convert.from_function(source, target=target)[0]
    assert check(model, source, before=False).passed and audit(model).findings == ()
    assert fix(fix(model)) == fix(model)
    for opened in (open_session(model), session(model, "cpu")):
        assert [value.name for value in opened.get_inputs()] == ["x", "state.tail"]
    np.testing.assert_array_equal(first_state(model)["state.tail"], random_array([1, 2, 8], 9))
    chunks = [random_array([1, 4, 8], seed) for seed in range(3)]
    expected = [source(chunk) for chunk in chunks]
    for variant in (model, fix(model, target="cuda"), fix(model, float16=True, float16_range=(-1, 1))):
        runner = Runner(variant, "cpu")
        for chunk, wanted in zip(chunks, expected, strict=True):
            assert_close(*runner(chunk).values(), wanted, 5e-3)


def test_the_cpu_target_pays_for_no_quirk_of_a_gpu(cli, tmp_path):
    def body(x):
        y = up(tf.atan(tf.abs(tf.signal.stft(x, 32, 8))))
        mean, variance = tf.nn.moments(y[:, ::4], [1], keepdims=True)
        return (y[:, ::4] - mean) * tf.math.rsqrt(variance + 1e-3)

    model, x = converted(body, [None, None], target="cpu"), random_array([2, 200])
    assert_close(run(model, x), body(x), 1e-4)
    assert "Atan" in ops(model) and not {"Tile", "Shape", "Concat"} & set(ops(model))
    assert [attributes(node)["pads"] for node in nodes(model) if node.op_type == "ConvTranspose"] == [[0, 1]]
    assert not {"Tile", "Shape", "Concat"} & set(ops(fix(converted(body, [None, None]), target="cpu")))
    onnx.save(model, tmp_path / "m.onnx")
    result = cli("audit", tmp_path / "m.onnx")
    assert result.code == 0 and "Nothing to fix" in result.out
    assert not audit(model, target="cuda").ok and audit(fix(model, target="cuda")).ok


def test_the_commands_repair_a_released_file_with_state(cli, tmp_path):
    found = cli("audit", V1 / "state.onnx", "--target", "tensorrt")
    assert [item.severity for item in audit(V1 / "state.onnx").findings] == ["warning"]
    assert found.code == 1 and "for a constant" in found.out and "-o fixed.onnx --target tensorrt" in found.out
    assert "Target: tensorrt." in cli("fix", V1 / "state.onnx", "-o", tmp_path / "m.onnx", "--target", "tensorrt").out
    assert cli("audit", tmp_path / "m.onnx", "--target", "tensorrt").code == 0
    stored, runner = np.load(V1 / "state_tensorflow.npz"), Runner(tmp_path / "m.onnx", "cpu")
    assert_close(np.stack([next(iter(runner(x).values())) for x in stored["x"]]), stored["y"])


def test_layer_normalisation_does_not_split_a_float16_run():
    model = convert.from_keras(
        keras_decoder("convnext_decoder"), opset=17, float16=True, float16_range=(-1, 1), verify=False
    )[0]
    assert ops(model).count("Cast") == 2
