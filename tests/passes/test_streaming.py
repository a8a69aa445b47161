"""`--stream`. Each expected value is the offline model's, in plain onnxruntime."""

import json
import math

import numpy as np
import onnx
import pytest

from lab.cases import local_networks
from lab.cases.onnx_layers import random_array
from lab.cases.yardsticks import yardstick
from support import open_session, parsed_model, run, sampled
from tf2onnx_ctpad import CtpadError, Runner, audit, check, first_state, fix
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.stream_record import read_stream
from tf2onnx_ctpad.passes.lower.streaming import signals
from tf2onnx_ctpad.receptive_field.field import usual_trace
from tf2onnx_ctpad.receptive_field.sizes import dynamic_axes, takes

W = random_array([2, 2, 3]) / 2
SIGNAL = "float[N,2,T] x"


def decibels(actual, expected):
    assert actual.shape == expected.shape
    return 10 * math.log10(
        np.square(expected, dtype=float).sum() / (np.square(actual - expected, dtype=float).sum() + 1e-99)
    )


def joined(runner, x, size, axis=2, output_axis=2):
    pieces = [runner.run(chunk) for chunk in np.split(x, range(size, x.shape[axis], size), axis)]
    return np.concatenate([piece["y"] for piece in (*pieces, runner.flush())], output_axis)


@pytest.mark.parametrize("seed", sampled(range(500), 60))
def test_a_random_network_streams_exactly(seed):
    model, random = local_networks.draw(seed, 1 + (seed % 6 == 5), is_stream=True), np.random.default_rng(seed)
    frequencies = [24] * (seed % 6 == 5)
    if frequencies:
        model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = 24

    def expected(x):
        try:
            return run(model, x)
        except Exception:
            return None

    if all(expected(np.ones([1, 2, length, *frequencies], np.float32)) is None for length in range(200, 280)):
        pytest.skip("this network takes no length nearby")
    root = graph_of(model)
    steps = usual_trace(root, dynamic_axes(root)[1], is_stream=True).grid * int(random.choice([1, 1, 2, 7]))
    streaming = fix(
        model, stream=steps, verify=False, target=random.choice(["cpu", "cuda", "cuda-nhwc", "tensorrt"]).item()
    )
    record, runner, tried = read_stream(streaming), Runner(streaming, "cpu", threads=1), 0
    for length in (2, 5, int(record.delay), *random.integers(10, 150, 3), 200):  # Some are shorter than the delay.
        x = np.float32(random.uniform(0.5, 1.5, [1, 2, record.padded(max(length, 1)), *frequencies]))
        if (wanted := expected(x)) is not None and wanted.size and not is_below_a_window(model, x):
            tried += 1
            assert decibels(joined(runner, x, int(random.choice([steps, 5]))), wanted) > 100, length
    assert tried


def is_below_a_window(model, x):
    """onnxruntime still takes one step of a pooling there, where TensorFlow and ONNX take none."""
    root = graph_of(model)
    return not takes(root, dynamic_axes(root)[1], x.shape[2])


@pytest.mark.parametrize("steps", [1, 8])
def test_a_vocoder_computes_nothing_twice(steps):
    model, x = yardstick("vocoder"), random_array([1, 21, 80])
    streaming = fix(model, stream=steps, target="cpu")
    assert decibels(joined(Runner(streaming, "cpu"), x, steps, 1, 1), run(model, x)) > 100
    root = graph_of(streaming)
    lengths = {
        op: [
            root.shape(node.output[0] if op == "Conv" else node.input[0])[-1]
            for node in root.nodes
            if node.op_type == op
        ]
        for op in ("Conv", "ConvTranspose")
    }
    assert set(lengths["Conv"]) == {steps * scale for scale in (1, 8, 40, 200)}
    assert lengths["ConvTranspose"] == [steps * scale for scale in (1, 8, 40)]


@pytest.mark.parametrize(
    "body, delay",
    [
        ("y = Conv<pads=[2,0]>(x, w)", 0),
        ("p = Pad(x, causal) a = Conv(p, w) b = MaxPool<kernel_shape=[3]>(p) y = Add(a, b)", 0),
        ("a = Conv<pads=[2,2]>(x, w) y = Slice(a, zero, minus_two, two)", 0),
        ("a = Conv<pads=[1,1]>(x, w) b = Conv<pads=[2,2], dilations=[2]>(a, w) y = Add(x, b)", 3),
        ('p = Pad<mode="reflect">(x, even) y = Conv(p, w)', 1),
        ("a = ConvTranspose<strides=[2]>(x, w) y = Slice(a, zero, minus_one, two)", 0),
    ],
)
def test_the_delay_is_the_least_that_the_layers_allow(body, delay):
    integers = {
        "causal": [0, 0, 2, 0, 0, 0],
        "even": [0, 0, 1, 0, 0, 1],
        "zero": [0],
        "two": [2],
        "minus_one": [-1],
        "minus_two": [-2],
    }
    model = parsed_model(body, SIGNAL, w=W, **{name: np.int64(own) for name, own in integers.items()})
    runner = Runner(fix(model, stream=4), "cpu")
    scale = 2 if "Transpose" in body else 1
    assert runner.run(random_array([1, 2, 4]))["y"].shape[2] == 4 * scale - delay


def test_a_server_needs_only_the_record_and_a_plain_session():
    model = parsed_model("a = Conv<pads=[1,1]>(x, w) y = ConvTranspose<strides=[2], pads=[1,0]>(a, w)", SIGNAL, w=W)
    streaming, x = fix(model, stream=4), random_array([1, 2, 10])
    record = json.loads(next(item.value for item in streaming.metadata_props if item.key == "tf2onnx_ctpad.stream"))
    assert record["outputs"] == [{"name": "y", "axis": 2, "steps": 8, "delay": 3}]
    assert all(
        dim.dim_value
        for value in (*streaming.graph.input, *streaming.graph.output)
        for dim in value.type.tensor_type.shape.dim
    )
    opened, state, pieces = open_session(streaming), first_state(streaming), []
    rubbish = np.concatenate([x, np.full([1, 2, 99], np.nan, np.float32)], 2)
    for start in range(0, 99, 4):
        feed = {"x": rubbish[..., start : start + 4], "stream.steps": np.int64([np.clip(10 - start, 0, 4)]), **state}
        results = dict(zip((value.name for value in opened.get_outputs()), opened.run(None, feed), strict=True))
        state = {name: results[f"{name}.next"] for name in state}
        ((first, end),) = results["stream.keep"]
        pieces.append(results["y"][..., first:end])
        if end < 8:
            break
    assert decibels(np.concatenate(pieces, 2), run(model, x)) > 100


def test_other_inputs_go_with_every_call_and_each_output_has_its_own_delay():
    body = "m = Mul(x, voice) y = Conv<pads=[1,1]>(m, w) z = MaxPool<kernel_shape=[2], strides=[2]>(y)"
    model = parsed_model(body, f"{SIGNAL}, float[N,2,1] voice", w=W)
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, None))
    feed = {"x": random_array([1, 2, 11]), "voice": random_array([1, 2, 1])}
    runner = Runner(fix(model, stream=2), "cpu")
    assert runner.flush()["y"].shape == (1, 2, 0)
    for _ in range(2):
        first, rest = runner.run(feed), runner.flush()
        for name, expected in zip("yz", open_session(model).run(None, feed), strict=True):
            assert decibels(np.concatenate([first[name], rest[name]], 2), expected) > 100
    with pytest.raises(CtpadError, match=r"must be float32 \[1, 2, steps\]"):
        runner.run(feed | {"x": np.zeros([1, 3, 4], np.float32)})


RECURRENT = 't = Transpose<perm=[2,0,1]>(x) y = GRU<hidden_size=2, direction="reverse">(t, k, k)'


@pytest.mark.parametrize(
    "body, steps, cause",
    [
        (RECURRENT, 4, "'y': this GRU runs backwards"),
        ("y = InstanceNormalization(x, g, g)", 4, "this InstanceNormalization sees the whole axis"),
        ("t = Transpose<perm=[0,2,1]>(x) a = MatMul(t, x) y = MatMul(x, a)", 4, "'a': this MatMul sees the whole"),
        ("y = Conv<strides=[4]>(x, w)", 7, "the grid of the model's strides, which is 4. Take 8"),
        ("y = Conv(x, w)", 0, "the number of steps"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(body, steps, cause):
    model = parsed_model(body, SIGNAL, w=W, k=random_array([1, 6, 2]), g=np.ones(2, np.float32))
    with pytest.raises(CtpadError, match=cause):
        fix(model, stream=steps)


def test_a_model_needs_one_axis_of_time():
    for inputs, cause in (("float[N,2,H,W] x", "the height and the width"), ("float[1,2,8] x", "has none")):
        with pytest.raises(CtpadError, match=cause):
            fix(parsed_model("y = Relu(x)", inputs), stream=4)


SAME = 'a = Conv<pads=[1,1]>(x, w) r = Sigmoid(a) y = Conv<auto_pad="SAME_UPPER", strides=[2]>(r, w)'


def test_verification_and_check_see_a_stream_that_is_wrong_only_at_its_ends(monkeypatch):
    model, recording = parsed_model(SAME, SIGNAL, w=W), random_array([1, 2, 101])
    assert check(fix(model, stream=4), model, data=recording).passed
    monkeypatch.setattr(signals.Signals, "_masked", lambda self, x, value, *_: value)
    with pytest.raises(CtpadError, match="differs"):
        fix(model, stream=4)
    assert not check(fix(model, stream=4, verify=False), model, data=recording).passed


def test_the_command_tells_the_delay_and_the_file_stays_as_it_is(cli, tmp_path):
    onnx.save(parsed_model(SAME, SIGNAL, w=W), tmp_path / "m.onnx")
    result = cli("fix", tmp_path / "m.onnx", "-o", path := tmp_path / "s.onnx", "--stream", 4)
    assert "'y' comes 2 at a time, with a delay of 1, which is 2 step(s)" in result.out
    assert "a multiple of 2" in result.out
    assert "Verified" in result.out
    assert audit(path).ok
    assert fix(path, fold=True) == onnx.load(path)
    assert cli("bench", path, "--runs", 1).code == 0
    assert "has state already" in cli("fix", path, "-o", path, "--stream", 4).err


@pytest.mark.parametrize("seed", range(8))
def test_the_provider_makes_no_copy_and_can_capture_it(seed, null_libraries):
    model = local_networks.draw(seed, 1, is_stream=True) if seed else yardstick("vocoder")
    root = graph_of(model)
    report = audit(fix(model, stream=4 * usual_trace(root, dynamic_axes(root)[1], is_stream=True).grid), placement=True)
    assert (report.placement.copies, report.placement.cuda_graph_obstacles) == (0, ())


def test_float16_streams_too():
    model = yardstick("vocoder")
    streaming, x = fix(model, stream=4, float16=True, float16_range=(-1, 1)), random_array([1, 21, 80])
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in streaming.graph.initializer)
    assert decibels(joined(Runner(streaming, "cpu"), x, 4, 1, 1), run(model, x)) > 40


def test_check_says_that_it_adds_zeros_and_stores_them(tmp_path):
    model, recording = parsed_model(SAME, SIGNAL, w=W), random_array([1, 2, 101])
    report = check(streaming := fix(model, stream=4), model, data=recording, save_reference=tmp_path / "r.npz")
    assert any("zeros were added to bring x to [1, 2, 102]" in note for note in report.notes)
    assert check(model, tmp_path / "r.npz").passed
    assert check(model, streaming, data=recording).passed


def test_a_call_that_fails_leaves_the_stream_as_it_was():
    model = parsed_model("a = Conv<pads=[1,1]>(x, w) y = Add(a, voice)", f"{SIGNAL}, float[1,2,1] voice", w=W)
    runner, x, voice = Runner(fix(model, stream=4), "cpu"), random_array([1, 2, 6]), random_array([1, 2, 1])
    for others in ({}, {"voice": voice[0]}, {"voice": voice, "vioce": voice}):
        with pytest.raises(CtpadError, match=r"v[oi]+ce"):
            runner.run({"x": x, **others})
    pieces = [runner.run({"x": x, "voice": voice})["y"], runner.flush()["y"]]
    assert decibels(np.concatenate(pieces, 2), run(model, x, voice=voice)) > 100


@pytest.mark.parametrize(
    "body, dtype, steps",
    [
        ('y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, , half)', "float", 2),
        ("f = Cast<to=1>(x) y = Conv<pads=[1,1]>(f, w)", "int16", 4),
        ("l = Log(x) i = Cast<to=7>(l) y = Gather(half, i)", "float", 4),
    ],
    ids=["a chunk of one", "16-bit samples", "a computed index"],
)
def test_what_only_a_chunk_meets(body, dtype, steps):
    model = parsed_model(body, f"{dtype}[N,2,T] x", w=W, half=np.float32([1, 1, 0.5]))
    x = np.random.default_rng(0).uniform(1, 15, [1, 2, 18]).astype(dtype.replace("float", "float32"))
    assert decibels(joined(Runner(fix(model, stream=steps, verify=False), "cpu"), x, steps), run(model, x)) > 100


def test_an_op_between_a_reflection_and_its_layer_adds_no_delay():
    bodies = [
        f'p = Pad<mode="reflect">(x, pads) {between} y = Conv(c, w)' for between in ("c = Identity(p)", "c = Abs(p)")
    ]
    models = [parsed_model(body, SIGNAL, w=W, pads=np.int64([0, 0, 1, 0, 0, 1])) for body in bodies]
    assert len({read_stream(fix(model, stream=4)).delay for model in models}) == 1


def test_an_input_that_is_an_output_is_refused():
    model = parsed_model("y = Relu(x)", SIGNAL)
    model.graph.output.append(model.graph.input[0])
    with pytest.raises(CtpadError, match="an input and an output"):
        fix(model, stream=1)
