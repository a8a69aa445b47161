"""A Fourier transform that became a convolution or a matrix product must keep all of float32."""

import json

import numpy as np
import onnx
import pytest
import scipy.linalg
import tensorflow as tf

from lab.cases import audio
from lab.cases.onnx_layers import random_array
from lab.gpu import pretend
from support import STRATEGIES, parsed_model, run
from tf2onnx_ctpad import audit, check, fix
from tf_support import converted, up


def needs_tf32_off(model, **options):
    return any(finding.kind == "needs-tf32-off" for finding in audit(model, options=options).findings)


def inverse(x):
    return tf.signal.inverse_stft(tf.complex(x, x * x), 64, 16)


TRANSFORMS = {
    "stft": (audio.log_mel, [None, None]),
    "short window": (lambda x: tf.abs(tf.signal.stft(x, 100, 40, 512)), [1, 800]),
    "rfft": (lambda x: tf.abs(tf.signal.rfft(x)), [None, 16]),
    "odd rfft": (lambda x: tf.abs(tf.signal.rfft(x)), [None, 3, 75]),
    "irfft": (lambda x: tf.signal.irfft(tf.complex(x, x * x)), [None, 17]),
    "inverse stft": (inverse, [None, None, 33]),
    "two axes": (lambda x: tf.abs(tf.signal.rfft2d(x)), [1, 16, 16]),
    "by hand": (lambda x: tf.matmul(x, np.fft.rfft(np.eye(64)).real.astype(np.float32)), [None, 64]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_audit_says_so(name):
    model = converted(*TRANSFORMS[name])
    assert needs_tf32_off(model) and not needs_tf32_off(model, use_tf32=0)
    assert "quiet frequencies" in audit(model, options={"use_tf32": True}).findings[0].message


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_under_every_strategy(strategy):
    assert needs_tf32_off(fix(converted(*TRANSFORMS["inverse stft"]), strategy=strategy))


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


def test_convert_says_so(cli, caplog, tmp_path):
    module = tf.Module()
    module.call = tf.function(audio.log_mel, [tf.TensorSpec([1, 1000])], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "saved"), module.call)
    assert "use_tf32=0" in cli("convert", tmp_path / "saved", "-o", tmp_path / "m.onnx").out
    for plugin in (False, True):
        caplog.clear()
        converted(audio.log_mel, [1, 1000], plugin)
        assert caplog.text.count("use_tf32=0") == 1


def network_behind_a_spectrogram(x):
    emphasised = tf.nn.conv1d(x[..., None], np.array([[[-0.97]], [[1]]], np.float32), 1, "VALID")[..., 0]
    return up(audio.log_mel(emphasised))


def test_float16_keeps_the_front_end_in_float32_and_tf32_off(null_libraries, tmp_path):
    half = converted(network_behind_a_spectrogram, [None, None], float16=True)
    (narrowed,) = [item for item in half.graph.initializer if item.data_type == onnx.TensorProto.FLOAT16]
    assert list(narrowed.dims) == [40, 2, 3]
    source = tf.function(network_behind_a_spectrogram, [tf.TensorSpec([None, None])], autograph=False)
    assert check(half, source, data=audio.tone(), before=False).passed
    onnx.save(half, tmp_path / "m.onnx")
    code = """
import json, numpy
from tf2onnx_ctpad import Runner, session
x = numpy.ones((1, 999), "f")
Runner("m.onnx", "cuda").run(x)
session("m.onnx", "cuda", tf32=True).run(None, {"x": x})
from tf2onnx_ctpad.cli.main import main
main("bench m.onnx --runs 1 --json --atol 1e30 --shape 1,999 --option prefer_nhwc=0 --option fuse_conv_bias=0".split())
"""
    process, engines = pretend.run(code, tmp_path)
    assert "TF32 stays off" in process.stderr and "plain" in engines and "tensor-core" not in engines, process.stderr
    assert json.loads(process.stdout)["options"]["use_tf32"] == "0"
    assert run(half, audio.tone()).shape == network_behind_a_spectrogram(audio.tone()).shape
