"""Small seeded Keras networks, for the demo, the tests and the benchmark."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf


def unet(sizes: tuple[int | None, ...], kernel: int = 3, width: int = 16, depth: int = 3, channels: int = 1) -> Any:
    """Return a U-Net with batch normalisation and a spatial axis for each of `sizes`. A size of None is dynamic."""
    layers = tf.keras.layers
    conv, pool, up = (
        getattr(layers, name.format(len(sizes))) for name in ("Conv{}D", "MaxPool{}D", "Conv{}DTranspose")
    )

    def normalised(value: Any) -> Any:
        return layers.ReLU()(layers.BatchNormalization()(value))

    value = image = tf.keras.Input((*sizes, channels), name="image")
    skips = []
    for level in range(depth):
        skips.append(normalised(conv(width << level, 3, padding="same")(value)))
        value = pool(2)(skips[-1])
    value = normalised(conv(width << depth, 3, padding="same")(value))
    for level in reversed(range(depth)):
        value = normalised(up(width << level, kernel, 2, "same", name=f"up{level}")(value))
        value = normalised(conv(width << level, 3, padding="same")(layers.Concatenate()([value, skips[level]])))
    return seeded(tf.keras.Model(image, conv(2, 1, name="logits")(value), name=f"unet{len(sizes)}d"))


def tiling_decoder() -> Any:
    """Return a decoder for any input size, whose transposed convolution has a kernel smaller than its stride."""
    layers = tf.keras.layers
    code = tf.keras.Input((None, None, 8), name="code")
    value = layers.Conv2DTranspose(8, 2, 3, "valid", activation="relu")(code)
    return seeded(tf.keras.Model(code, layers.Conv2D(3, 3, padding="same", name="image")(value), name="decoder"))


def instance_unet() -> Any:
    """Return a 3D U-Net for any input size, with instance normalisation as is usual in medical imaging."""
    layers = tf.keras.layers

    def stage(value: Any, width: int) -> Any:
        return layers.LeakyReLU()(layers.GroupNormalization(width)(layers.Conv3D(width, 3, padding="same")(value)))

    image = tf.keras.Input((None, None, None, 1), name="image")
    skip = stage(image, 8)
    value = layers.Conv3DTranspose(8, 3, 2, "same")(stage(layers.MaxPool3D(2)(skip), 16))
    logits = layers.Conv3D(2, 1, name="logits")(stage(layers.Concatenate()([value, skip]), 8))
    return seeded(tf.keras.Model(image, logits, name="unet3d"))


def generator(width: int = 64) -> Any:
    """Return a DCGAN generator, which maps 100 numbers to a 64 x 64 colour image."""
    layers = tf.keras.layers
    noise = tf.keras.Input((100,), name="noise")
    value = layers.Dense(4 * 4 * width * 8, use_bias=False)(noise)
    value = layers.Reshape((4, 4, width * 8))(layers.LeakyReLU()(layers.BatchNormalization()(value)))
    for factor in (4, 2, 1):
        value = layers.Conv2DTranspose(width * factor, 5, 2, "same", use_bias=False)(value)
        value = layers.LeakyReLU()(layers.BatchNormalization()(value))
    image = layers.Conv2DTranspose(3, 5, 2, "same", activation="tanh", name="image")(value)
    return seeded(tf.keras.Model(noise, image, name="generator"))


def seeded(model: Any, seed: int = 0) -> Any:
    """Randomise the weights. Keras starts biases at zero and normalisation at the identity, which hides mistakes."""
    random = np.random.default_rng(seed)

    def random_values(weight: Any) -> Any:
        shape = tuple(weight.shape)
        if "variance" in weight.name or "gamma" in weight.name:
            return random.uniform(0.7, 1.3, shape)
        return random.normal(0, (1.5 / np.prod(shape[:-1])) ** 0.5 if len(shape) > 1 else 0.1, shape)

    model.set_weights([random_values(weight) for weight in model.weights])
    return model


def blobs() -> Any:
    """Return a grey picture of 8 bits that is larger than the networks' own size."""
    rows, columns = np.mgrid[:300, :400]
    return (127.5 + 127.5 * np.sin(rows / 9 + np.sin(columns / 23)) * np.cos(columns / 11)).astype(np.uint8)[..., None]


def as_png(picture: Any) -> bytes:
    return bytes(tf.io.encode_png(picture).numpy())


def balanced(model: Any, picture: Any) -> Any:
    """Shift an untrained network's last bias, so that it finds each of its classes in the picture."""
    kernel, bias = model.layers[-1].get_weights()
    height, width = model.input_shape[1:3]
    model.layers[-1].set_weights([kernel, bias - np.median(model(picture[None, :height, :width] / 255), (0, 1, 2))])
    return model
