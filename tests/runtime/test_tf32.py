"""A Fourier transform that became a convolution or a matrix product must keep float32's accuracy. TF32 is emulated."""

import numpy as np
import onnx
import pytest
import scipy.linalg
import tensorflow as tf

from lab.cases import audio
from lab.cases.layer_space import relative_error
from lab.cases.onnx_layers import random_array
from lab.gpu import pretend
from support import STRATEGIES, assert_close, ops, parsed_model, run, under_tf32
from tf2onnx_ctpad import audit, check, fix
from tf2onnx_ctpad.passes.lower import tf32
from tf_support import converted, up


def needs_tf32_off(model, target=None, **options):
    return any(finding.kind == "needs-tf32-off" for finding in audit(model, target=target, options=options).findings)


def inverse(x):
    return tf.signal.inverse_stft(tf.complex(x, x * x), 64, 16)


CENTRED = (np.fft.rfft(np.eye(512)).real * np.pad(np.hanning(40), 236)[:, None]).astype(np.float32)
TRANSFORMS = {
    "stft": (audio.log_mel, [None, None]),
    "short window": (lambda x: tf.abs(tf.signal.stft(x, 100, 40, 512)), [1, 800]),
    "centred short window": (lambda x: tf.matmul(x, CENTRED), [None, 512]),
    "rfft": (lambda x: tf.abs(tf.signal.rfft(x)), [None, 16]),
    "odd rfft": (lambda x: tf.abs(tf.signal.rfft(x)), [None, 3, 75]),
    "irfft": (lambda x: tf.signal.irfft(tf.complex(x, x * x)), [None, 17]),
    "inverse stft": (inverse, [None, None, 33]),
    "two axes": (lambda x: tf.abs(tf.signal.rfft2d(x)), [1, 16, 16]),
    "by hand": (lambda x: tf.matmul(x, np.fft.rfft(np.eye(64)).real.astype(np.float32)), [None, 64]),
}


def example(signature):
    return random_array([size or 400 // (1 + 199 * (not axis)) for axis, size in enumerate(signature)])


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_is_right_under_tf32(name):
    body, signature = TRANSFORMS[name]
    x = audio.tone() if name == "stft" else example(signature)
    plain = converted(body, signature, target="cpu")
    assert not audit(plain, target="cuda").ok and needs_tf32_off(plain, target="cuda")
    assert not needs_tf32_off(plain, target="cuda", use_tf32=0)
    limit = 5e-3 if name == "stft" else 5e-6  # The logarithm enlarges the rounding of quiet bins.
    assert relative_error(run(under_tf32(plain), x), np.asarray(body(x))) > 10 * limit
    for model in (converted(body, signature), fix(plain, target="cuda"), fix(plain, target="tensorrt")):
        assert_close(run(under_tf32(model), x), body(x), limit)
        assert not needs_tf32_off(model) and fix(model) == model
        assert ops(fix(model, target="cpu")) == ops(plain)


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
def test_under_another_strategy_and_after_folding(strategy):
    body, signature = TRANSFORMS["inverse stft"]
    model, x = converted(lambda x: body(x) * 0.3, signature), example(signature)
    assert_close(run(under_tf32(fix(model, strategy=strategy, fold=True)), x), body(x) * 0.3, 5e-6)


BASIS = np.fft.rfft(np.eye(32)).real.astype(np.float32)
OTHER_PRODUCERS = {
    "Gemm": ("y = Gemm<transB=1>(x, w, b)", [3, 32], {"w": BASIS.T, "b": BASIS[1]}),
    "weights first": ("y = MatMul(w, x)", [2, 32, 3], {"w": BASIS.T}),
    "Einsum": ('y = Einsum<equation="...n,nk->...k">(x, w)', [2, 3, 32], {"w": BASIS}),
    "groups": ("y = Conv<group=2, strides=[8]>(x, w)", [1, 2, 64], {"w": np.tile(BASIS.T[:, None], (2, 1, 1))}),
    "inverse in groups": ("y = ConvTranspose<group=2>(x, w)", [1, 34, 5], {"w": np.tile(BASIS.T[:, None], (2, 1, 1))}),
    "a window apart": (
        "v = Mul(w, h) y = MatMul(x, v)",
        [3, 32],
        {"w": BASIS, "h": np.hanning(32).astype("f")[:, None]},
    ),
    "float64, transposed": ("c = Cast<to=1>(w) v = Transpose(c) y = MatMul(x, v)", [3, 32], {"w": BASIS.T.astype("d")}),
    "once float16": ("y = MatMul(x, w)", [3, 128], {"w": np.fft.rfft(np.eye(128)).real.astype("e").astype("f")}),
    "2D": ("y = Conv(x, w)", [1, 1, 2, 40], {"w": BASIS.T[:, None, None]}),
}


@pytest.mark.parametrize("most_stored", [0, 1 << 21], ids=["split on loading", "stored"])
@pytest.mark.parametrize("name", OTHER_PRODUCERS)
def test_other_producers_files(name, most_stored, monkeypatch):
    monkeypatch.setattr(tf32, "_MOST_STORED", most_stored)
    body, shape, constants = OTHER_PRODUCERS[name]
    model, x = parsed_model(body, f"float{shape} x", **constants), random_array(shape)
    repaired = fix(model)
    assert needs_tf32_off(model) and not needs_tf32_off(repaired) and fix(repaired) == repaired
    assert_close(run(under_tf32(repaired), x), run(model, x), 5e-6)
    assert_close(run(fix(repaired, target="cpu"), x), run(model, x), 1e-7)


def test_other_weights_are_no_transform():
    mel = tf.signal.linear_to_mel_weight_matrix(64, 64, 16_000, 20, 7600).numpy()
    noise = random_array([64, 64])
    signs = np.kron(*[scipy.linalg.hadamard(8, np.float32)] * 2)
    ramp = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    for weights in (
        noise,
        np.sign(noise),
        noise.round(),
        signs,
        ramp,
        mel,
        np.eye(64, dtype="f"),
        np.ones((64, 64), "f"),
    ):
        assert not needs_tf32_off(parsed_model("y = MatMul(x, w)", "float[N,64] x", w=weights))


def test_through_the_plugin():
    x = audio.tone()
    assert_close(run(under_tf32(converted(audio.log_mel, [None, None], plugin=True)), x), audio.log_mel(x), 5e-3)


def network_behind_a_spectrogram(x):
    emphasised = tf.nn.conv1d(x[..., None], np.array([[[-0.97]], [[1]]], np.float32), 1, "VALID")[..., 0]
    return up(audio.log_mel(emphasised))


def test_float16_keeps_the_front_end_in_float32_and_still_takes_tensor_cores(null_libraries, tmp_path):
    half = converted(network_behind_a_spectrogram, [None, None], float16=True, float16_range=(-1, 1))
    (narrowed,) = [item for item in half.graph.initializer if item.data_type == onnx.TensorProto.FLOAT16]
    assert list(narrowed.dims) == [40, 2, 3]
    source = tf.function(network_behind_a_spectrogram, [tf.TensorSpec([None, None])], autograph=False)
    assert check(half, source, data=audio.tone(), before=False).passed
    onnx.save(half, tmp_path / "m.onnx")
    onnx.save(converted(audio.log_mel, [None, None], target="cpu"), tmp_path / "unsplit.onnx")
    call = "import numpy; from tf2onnx_ctpad import Runner; Runner({!r}, 'cuda').run(numpy.ones((1, 999), 'f'))"
    assert set(pretend.run(call.format("m.onnx"), tmp_path)[1]) == {"tensor-core"}
    assert set(pretend.run(call.format("unsplit.onnx"), tmp_path)[1]) == {"plain"}
    assert run(half, audio.tone()).shape == network_behind_a_spectrogram(audio.tone()).shape
