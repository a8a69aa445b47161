"""The seven networks of the benchmark, the placement test and the GPU check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
import tf2onnx.convert
from onnx import ModelProto

from lab.cases.layer_space import Array
from lab.cases.onnx_layers import random_array
from tf2onnx_ctpad import convert
from tf2onnx_ctpad.cli.demo_networks import generator, unet


@dataclass(frozen=True)
class Network:
    function: Any
    signature: list[Any]
    x: Array

    def ours(self, strategy: str = "crop") -> ModelProto:
        return convert.from_function(self.function, self.signature, strategy=strategy)[0]

    def stock(self) -> ModelProto:
        model: ModelProto = tf2onnx.convert.from_function(self.function, self.signature)[0]
        return model

    def expected(self) -> Array:
        with tf.device("/cpu:0"):
            result: Array = self.function(self.x).numpy()
        return result


# For each: the Keras model at a given width, and the shape to run it at.
NETWORKS: dict[str, tuple[Callable[[int], Any], tuple[int, ...]]] = {
    "2D U-Net": (lambda width: unet((128, 128), width=width, channels=3), (1, 128, 128, 3)),
    "2D U-Net, any size": (lambda width: unet((None, None), width=width), (1, 128, 128, 1)),
    "2D U-Net, 5x5": (lambda width: unet((128, 128), kernel=5, width=width, channels=3), (1, 128, 128, 3)),
    "DCGAN generator": (lambda width: generator(width * 4), (4, 100)),
    "3D U-Net": (lambda width: unet((32, 32, 32), width=width // 2), (1, 32, 32, 32, 1)),
    "3D U-Net, any size": (lambda width: unet((None, None, None), width=width // 2), (1, 32, 32, 32, 1)),
    "1D U-Net": (lambda width: unet((None,), width=width, channels=2), (1, 8192, 2)),
}


def network(name: str, width: int = 16) -> Network:
    make, shape = NETWORKS[name]
    model = make(width)
    signature = [tf.TensorSpec(model.input_shape, tf.float32, "x")]
    return Network(tf.function(lambda x: model(x, training=False), autograph=False), signature, random_array(shape))
