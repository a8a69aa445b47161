"""Whole networks, in which the transposed convolution is the least of the trouble."""

import onnx
import pytest
import tensorflow as tf

from lab.cases.networks import network
from support import assert_close, assert_safe_for_cuda, ops, run
from tf2onnx_ctpad import fix
from tf_support import keras_of


def unetr(keras):
    layers = keras.layers
    volume = keras.Input([16, 16, 16, 1])
    tokens = layers.Reshape([64, 16])(layers.Conv3D(16, 4, 4)(volume))
    for _ in range(2):
        normed = layers.LayerNormalization()(tokens)
        tokens += layers.MultiHeadAttention(2, 8)(normed, normed)
        tokens += layers.Dense(16)(layers.Dense(32, "gelu")(layers.LayerNormalization()(tokens)))
    value = layers.Reshape([4, 4, 4, 16])(tokens)
    for _ in range(2):
        value = layers.GroupNormalization(-1)(layers.Conv3DTranspose(4, 3, 2, "same", activation="gelu")(value))
    return keras.Model(volume, layers.Conv3D(3, 1, activation="softmax")(layers.Concatenate()([value, volume])))


def separator(keras):
    layers = keras.layers
    masks = keras.Sequential(
        [layers.Conv2D(4, 5, 2, "same", activation="gelu"), layers.Conv2DTranspose(2, 5, 2, "same")]
    )
    masks.build([None, None, 33, 1])

    def separate(wave):
        spectrum = tf.signal.stft(wave, 64, 16, pad_end=True)
        shares = tf.nn.softmax(masks(tf.math.log1p(tf.abs(spectrum))[..., None]))[:, : tf.shape(spectrum)[1], :33]
        parts = spectrum[:, None] * tf.complex(tf.transpose(shares, [0, 3, 1, 2]), 0.0)
        return tf.signal.inverse_stft(parts, 64, 16, window_fn=tf.signal.inverse_stft_window_fn(16))

    archive = keras.export.ExportArchive()
    archive.track(masks)
    archive.add_endpoint("serve", separate, [tf.TensorSpec([None, None], name="wave")])
    return archive


@pytest.mark.parametrize("name", ["unetr.keras", "separator"])
def test_converts_and_passes_check(name, cli, tmp_path):
    keras, source, output = keras_of(3), tmp_path / name, tmp_path / "m.onnx"
    keras.utils.set_random_seed(0)
    if name == "separator":
        separator(keras).write_out(str(source))
    else:
        unetr(keras).save(source)
    for command in (["convert", source, "-o", output], ["check", output, source, "--no-before"]):
        result = cli(*command)
        assert result.code == 0, result
    assert_safe_for_cuda(onnx.load(output))


@pytest.mark.parametrize("name", ["2D U-Net, any size", "3D U-Net, any size"])
def test_stocks_file_becomes_as_lean_as_our_own(name):
    source = network(name, width=2)
    stock = source.stock()
    for strategy in ("crop", "kernel"):
        folded = fix(stock, strategy=strategy, match="tensorflow", fold=True, verify=False)
        assert fix(folded, strategy=strategy, fold=True, verify=False) == folded
        assert len(ops(folded)) <= 1.5 * len(ops(source.ours(strategy))) and "Shape" not in ops(folded)
        assert_close(run(folded, source.x), source.expected())
