"""The decoders as Keras models, in Keras 3 and in Keras 2."""

from __future__ import annotations

import importlib
from typing import Any

import tensorflow as tf

from lab.cases.decoders import DECODERS


class KerasBlocks:
    def __init__(self, keras: Any, rank: int) -> None:
        self._keras = keras
        self._layers = keras.layers
        self._rank = rank
        self._ops = getattr(keras, "ops", None)  # Keras 2 takes TensorFlow's own functions instead

    def _scales(self) -> dict[str, Any]:
        uniform = self._keras.initializers.RandomUniform
        return {"gamma_initializer": uniform(0.5, 1.5), "beta_initializer": uniform(-0.1, 0.1)}

    def _with_bias(self, name: str, *arguments: Any, **named: Any) -> Any:
        layer = getattr(self._layers, name.replace("#", str(self._rank)))
        return layer(*arguments, bias_initializer="random_uniform", **named)

    def conv(self, x: Any, channels: int, size: int, stride: int = 1, dilation: int = 1, reflect: bool = False) -> Any:
        if reflect:
            pads = [[0, 0], *[[size // 2] * 2] * self._rank, [0, 0]]
            x = self._ops.pad(x, pads, "reflect") if self._ops else tf.pad(x, pads, "REFLECT")
        padding = "valid" if reflect else "same"
        return self._with_bias("Conv#D", channels, size, stride, padding, dilation_rate=dilation)(x)

    def up(self, x: Any, channels: int, size: int, stride: int) -> Any:
        return self._with_bias("Conv#DTranspose", channels, size, stride, "same")(x)

    def depthwise(self, x: Any, size: int) -> Any:
        return self._with_bias("DepthwiseConv#D", size, padding="same")(x)

    def mlp(self, x: Any) -> Any:
        wide = self._with_bias("Dense", 4 * x.shape[-1])(self._layers.LayerNormalization(**self._scales())(x))
        return self._with_bias("Dense", x.shape[-1])((self._ops or tf.nn).gelu(wide, approximate=True))

    def instance_norm(self, x: Any) -> Any:
        return self._layers.GroupNormalization(x.shape[-1], **self._scales())(x)

    def double(self, x: Any, interpolation: str) -> Any:
        if self._rank == 3:
            return self._layers.UpSampling3D(2)(x)
        return self._layers.UpSampling2D(2, interpolation=interpolation)(x)

    def halve(self, x: Any) -> Any:
        return getattr(self._layers, f"MaxPooling{self._rank}D")(2)(x)

    def relu(self, x: Any, slope: float = 0) -> Any:
        return (self._layers.LeakyReLU(slope) if slope else self._layers.ReLU())(x)

    def add(self, x: Any, y: Any) -> Any:
        return self._layers.Add()([x, y])

    def concat(self, parts: list[Any]) -> Any:
        return self._layers.concatenate(parts)


def keras_decoder(name: str, version: int = 3) -> Any:
    keras = importlib.import_module("keras" if version == 3 else "tf_keras")
    body, shape = DECODERS[name]
    keras.utils.set_random_seed(0)
    x = keras.Input([*(None for _ in shape[1:-1]), shape[-1]], name="x")
    return keras.Model(x, body(KerasBlocks(keras, len(shape) - 2), x))
