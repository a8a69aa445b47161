"""The GPU check's cases for known faults of the CUDA provider. Each is converted from TensorFlow, and must equal it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from lab.cases.layer_space import Array
from lab.cases.onnx_layers import random_array
from tf2onnx_ctpad.common.options import CHANNELS_LAST, CUDA_GRAPH, FUSED_BIAS

_IMAGES = [None, None, None, 3]


@dataclass(frozen=True)
class Trap:
    body: Callable[[Any], Any]
    signature: Sequence[int | None]
    shape: Sequence[int]  # Each trap is called three times at this shape, since some are right in their first run.
    options: Mapping[str, str] = field(default_factory=dict)
    target: str = "cuda"

    def inputs(self) -> list[Array]:
        return [random_array(self.shape, seed) for seed in range(3)]


def _normalised_bottleneck(x: Any) -> Any:
    features = tf.nn.conv2d(x, random_array([4, 4, 3, 3]), 2, "SAME")
    mean, variance = tf.nn.moments(features, [1, 2], keepdims=True)
    return (features - mean) * tf.math.rsqrt(variance + 1e-3) + random_array([3]) + x[:, ::2, ::2]


def _biased(x: Any, scale: Any = 1) -> Any:
    first = tf.nn.conv2d(x, random_array([3, 3, 3, 3]) * scale, 1, "SAME") + random_array([3])
    return tf.nn.conv2d(tf.nn.relu(first), random_array([3, 3, 3, 4]), 1, "SAME") + random_array([4])


def _modulated(x: Any) -> Any:
    return _biased(x, 1 + tf.reduce_mean(x, [0, 1, 2])[:, None])


def _integers(x: Any) -> Any:
    return tf.cast(tf.abs(x) * 100, tf.int32)


def _histogram(x: Any) -> Any:
    return tf.cast(tf.scatter_nd(_integers(x)[:, None] % 8, _integers(x) - 50, [8]), tf.float32)


def _padded(pool: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda x: pool(tf.pad(x - 2, [[0, 0], [0, 1], [0, 1], [0, 0]]), 2, 2, "VALID")


def _gathered(x: Any) -> Any:
    return tf.gather_nd(x, _integers(x[:, :2]) % 4)


def _remainders(x: Any) -> Any:
    return tf.cast(_integers(x) % (_integers(x[:1]) + np.int32(1)), tf.float32)


_NHWC, _GRAPHS = {CHANNELS_LAST: "1", FUSED_BIAS: "1"}, {CUDA_GRAPH: "1"}
TRAPS = {
    "instance normalisation of one pixel": Trap(_normalised_bottleneck, _IMAGES, [2, 2, 2, 3]),
    "a fused bias": Trap(_biased, _IMAGES, [2, 8, 8, 3], {FUSED_BIAS: "1"}),
    "a fused bias under channels last": Trap(_biased, _IMAGES, [2, 8, 8, 3], _NHWC, "cuda-nhwc"),
    "computed weights under channels last": Trap(_modulated, _IMAGES, [2, 8, 8, 3], _NHWC, "cuda-nhwc"),
    "an integer scatter": Trap(_histogram, [None], [64]),
    "zeros before an average pooling": Trap(_padded(tf.nn.avg_pool2d), _IMAGES, [2, 5, 5, 3]),
    "zeros before a max pooling": Trap(_padded(tf.nn.max_pool2d), _IMAGES, [2, 5, 5, 3]),
    "GatherND with CUDA graphs": Trap(_gathered, [4, 4], [4, 4], _GRAPHS),
    "Mod by a computed divisor with CUDA graphs": Trap(_remainders, [4, 4], [4, 4], _GRAPHS),
}
