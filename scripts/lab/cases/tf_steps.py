"""The steps that random TensorFlow graphs are made of.

Each takes a `Dice` and an example of its input, and returns a function of that input and of one earlier value. It may
return nonsense: a step that TensorFlow rejects is simply drawn again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from lab.cases.dice import Dice

Step = Callable[[Any, Any], Any]
STEPS: list[Callable[[Dice, Any], Step]] = []


def _step(weight: int = 1) -> Callable[[Callable[[Dice, Any], Step]], Callable[[Dice, Any], Step]]:
    def register(make: Callable[[Dice, Any], Step]) -> Callable[[Dice, Any], Step]:
        STEPS.extend([make] * weight)
        return make

    return register


def _sizes(x: Any) -> list[Any]:
    """Constants wherever `x` has them, as Keras has it."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _operand(dice: Dice, x: Any) -> Any:
    """A constant that broadcasts against `x` in any way, also to a higher rank."""
    shape = [size if dice.chance(0.4) else 1 for size in x.shape][dice.below(len(x.shape) + 1) :]
    if dice.chance(0.1):
        shape = [2] + [1] * (len(x.shape) - len(shape)) + shape
    return dice.array(shape)


def _require_room(x: Any, weights: Any, rates: list[int], padding: str) -> None:
    """Where a VALID window does not fit, oneDNN's kernels sometimes return garbage instead of an empty result."""
    for size, kernel, rate in zip(x.shape[1:-1], weights.shape, rates, strict=False):
        if padding == "VALID" and size is not None and size <= (kernel - 1) * rate:
            raise ValueError("the window does not fit")


def _as_documented(function: Callable[[Any], Any], rank: int, strides: list[int]) -> Step:
    """TensorFlow's plain 3D CPU kernels shift a SAME window that is shorter than its stride, and XLA does not."""

    def step(x: Any, _: Any) -> Any:
        result = function(x)
        if rank == 3 and max(strides) > 2 and tf.executing_eagerly():
            return tf.function(function, jit_compile=True, autograph=False)(x)
        return result

    return step


@_step(5)
def transposed_convolution(dice: Dice, x: Any) -> Step:
    rank = len(x.shape) - 2
    kernel, strides = dice.several(rank, 1, 2, 3, 4), dice.several(rank, 1, 2, 2, 3)
    weights = dice.weights([*kernel, dice.pick(1, 2, 3), x.shape[-1]])
    padding = dice.pick("SAME", "SAME", "VALID")
    extras = [max(k - s, 0) if padding == "VALID" else 0 for k, s in zip(kernel, strides, strict=True)]

    def step(x: Any, _: Any) -> Any:
        batch, *sizes, _ = _sizes(x)
        outs = [size * stride + extra for size, stride, extra in zip(sizes, strides, extras, strict=True)]
        return tf.nn.conv_transpose(x, weights, [batch, *outs, weights.shape[-2]], strides, padding)

    return step


@_step(4)
def convolution(dice: Dice, x: Any) -> Step:
    rank = len(x.shape) - 2
    weights = dice.weights([*dice.several(rank, 1, 2, 3, 3, 4), x.shape[-1], dice.pick(1, 2, 3)])
    padding = dice.pick("SAME", "SAME", "VALID")
    options = {dice.pick("strides", "strides", "dilations"): dice.several(rank, 1, 1, 2, 3, 4)}

    def convolve(x: Any) -> Any:
        if x.shape[-1] not in (None, weights.shape[-2]):
            raise ValueError("the number of groups would change from run to run")
        _require_room(x, weights, options.get("dilations", [1] * rank), padding)
        return tf.nn.convolution(x, weights, padding=padding, **options)

    return _as_documented(convolve, rank, options.get("strides", [1]))


@_step()
def depthwise(dice: Dice, x: Any) -> Step:
    weights = dice.weights([*dice.several(2, 1, 2, 3), x.shape[-1], dice.pick(1, 2)])
    stride, rate = dice.pick((1, 1), (2, 1), (3, 1), (1, 2))
    padding = dice.pick("SAME", "VALID")

    def step(x: Any, _: Any) -> Any:
        _require_room(x, weights, [rate, rate], padding)
        return tf.nn.depthwise_conv2d(x, weights, [1, stride, stride, 1], padding, dilations=[rate, rate])

    return step


@_step(2)
def pooling(dice: Dice, x: Any) -> Step:
    rank = len(x.shape) - 2
    pool = dice.pick(tf.nn.max_pool, tf.nn.avg_pool)
    options = dice.several(rank, 1, 2, 2, 3), dice.several(rank, 1, 2, 2, 3, 4), dice.pick("SAME", "VALID")
    return _as_documented(lambda x: pool(x, *options), rank, options[1])


@_step()
def patches(dice: Dice, x: Any) -> Step:
    sizes, strides, rates = ([1, *dice.several(2, 1, 2, most), 1] for most in (3, 3, 1))
    padding = dice.pick("SAME", "VALID")
    return lambda x, _: tf.image.extract_patches(x, sizes, strides, rates, padding)


@_step(2)
def resize(dice: Dice, x: Any) -> Step:
    factors, fixed = dice.several(2, 1, 2, 2, 3), dice.several(2, 1, 3, 4, 5, 7, 11)
    sizing = dice.pick("factors", "fixed", "other")
    method = dice.pick("nearest", "bilinear", "area")
    legacy = dice.pick(None, None, False, True)

    def step(x: Any, other: Any) -> Any:
        size: Any = tf.shape(other)[1:3] if sizing == "other" else fixed
        if sizing == "factors":
            size = tf.shape(x)[1:3] * factors
        if legacy is None:
            return tf.image.resize(x, size, method)
        return tf.compat.v1.image.resize(x, size, method, align_corners=legacy)

    return step


@_step(4)
def with_a_constant(dice: Dice, x: Any) -> Step:
    operand = _operand(dice, x)
    combine = dice.pick(tf.add, tf.add, tf.subtract, tf.multiply, tf.multiply, tf.maximum, tf.minimum)
    return dice.pick(
        lambda x, _: combine(x, operand),
        lambda x, _: combine(operand, x),
        lambda x, _: x / (np.abs(operand) + 1),
        lambda x, _: tf.maximum(x, x * operand),
    )


@_step(3)
def with_another_value(dice: Dice, x: Any) -> Step:
    combine: Step = dice.pick(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.math.squared_difference)
    return combine


@_step(2)
def bias(dice: Dice, x: Any) -> Step:
    values = dice.array(x.shape[-1:])
    return lambda x, _: tf.nn.bias_add(x, values)


@_step()
def batch_normalisation(dice: Dice, x: Any) -> Step:
    scale, offset, mean, variance = (dice.array(x.shape[-1:]) for _ in range(4))
    options = {"is_training": dice.chance(0.5), "exponential_avg_factor": dice.pick(1.0, 0.1), "epsilon": 0.01}
    return lambda x, _: tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, np.abs(variance), **options)[0]


@_step(3)
def activation(dice: Dice, x: Any) -> Step:
    function = dice.pick(
        *(tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.selu, tf.nn.silu, tf.nn.softplus, tf.tanh),
        *(tf.sigmoid, tf.abs, tf.negative, tf.square, tf.sin, tf.stop_gradient),
        lambda x: tf.clip_by_value(x, -0.3, 0.4),
        lambda x: tf.where(x > 0, tf.sqrt(x + 0.25) - 0.5, x),
    )
    return lambda x, _: function(x)


@_step(2)
def reduction(dice: Dice, x: Any) -> Step:
    reduce = dice.pick(tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_logsumexp)
    axes = list({dice.axis(x) % len(x.shape) for _ in range(dice.pick(1, 2, 3))})
    keeps = dice.chance(0.6)
    return dice.pick(lambda x, _: reduce(x, axes, keeps), lambda x, _: x - reduce(x, axes, True))


@_step(2)
def along_an_axis(dice: Dice, x: Any) -> Step:
    axis = dice.axis(x)
    return dice.pick(
        lambda x, _: tf.nn.softmax(x, axis),
        lambda x, _: tf.nn.log_softmax(x, axis),
        lambda x, other: tf.concat([x, other], axis),
        lambda x, _: tf.concat([x, -x], axis),
        lambda x, _: tf.subtract(*tf.split(x, 2, axis)),
        lambda x, _: tf.gather(x, [0, 1, 0], axis=axis),
        lambda x, _: tf.gather(x, 0, axis=axis),
        lambda x, _: tf.reverse(x, [axis]),
        lambda x, _: tf.cumsum(x, axis),
        lambda x, _: tf.repeat(x, 2, axis),
        lambda x, _: tf.expand_dims(x, axis),
        lambda x, _: tf.squeeze(x, axis),
        lambda x, _: tf.stack([x, x * 2], axis),
    )


@_step(3)
def slicing(dice: Dice, x: Any) -> Step:
    def part() -> Any:
        bounds = dice.pick(None, None, 0, 1, -2), dice.pick(None, None, -1, 2, 99), dice.pick(None, None, None, 2, -1)
        return dice.pick(slice(None), slice(None), slice(*bounds), slice(*bounds), dice.pick(0, -1, None, Ellipsis))

    index = tuple(part() for _ in range(1 + dice.below(len(x.shape))))
    axis = dice.axis(x) % len(x.shape)
    before = (slice(None),) * axis
    begins = dice.several(len(x.shape), 0, 0, 1)
    return dice.pick(
        lambda x, _: x[index],
        lambda x, _: x[index],
        lambda x, _: x[(*before, slice(None, tf.shape(x)[axis] - 1))],
        lambda x, other: x[(*before, slice(tf.shape(x)[axis] // 2, tf.shape(other)[-1] + 2))],
        lambda x, _: tf.slice(x, begins, [-1] * len(begins)),
    )


@_step(2)
def padding(dice: Dice, x: Any) -> Step:
    widths = [dice.several(2, 0, 1, 2) if dice.chance(0.5) else [0, 0] for _ in x.shape]
    if dice.chance(0.7):
        widths[0] = widths[-1] = [0, 0]
    mode, value = dice.pick(("CONSTANT", 0), ("CONSTANT", 0), ("CONSTANT", 0.5), ("REFLECT", 0), ("SYMMETRIC", 0))
    return lambda x, _: tf.pad(x, widths, mode, value)


@_step(2)
def rearranging(dice: Dice, x: Any) -> Step:
    perm = dice.random.permutation(len(x.shape)).tolist()
    repeats = dice.several(len(x.shape), 1, 1, 2)
    return dice.pick(
        lambda x, _: tf.transpose(x, perm),
        lambda x, _: tf.tile(x, repeats),
        lambda x, _: tf.reshape(x, [tf.shape(x)[0], -1, _sizes(x)[-1]]),
        lambda x, other: tf.reshape(x, [tf.shape(other)[0], -1]),
        lambda x, _: tf.reshape(x, [*_sizes(x)[:-2], _sizes(x)[-1], _sizes(x)[-2]]),
        lambda x, _: tf.nn.depth_to_space(tf.concat([x, -x, x * 2, x + 1], -1), 2),
        lambda x, _: tf.nn.space_to_depth(x, 2),
    )


@_step()
def dense(dice: Dice, x: Any) -> Step:
    weights = dice.weights([x.shape[-1], dice.pick(2, 4, 6)])
    return dice.pick(
        lambda x, _: x @ weights,
        lambda x, _: tf.tensordot(x, weights, 1),
        lambda x, _: tf.einsum("...i,io->...o", x, weights),
        lambda x, _: tf.reshape(x @ weights, [tf.shape(x)[0], 2, 1, weights.shape[1] // 2]),
    )


@_step(3)
def normalisation(dice: Dice, x: Any) -> Step:
    """Over any axes, so that most are no instance, group or layer normalisation, and must be left alone."""
    rank = len(x.shape)
    groups = dice.pick(0, 0, 1, 2, x.shape[-1])
    usual = [*range(1, rank - 1), rank] if groups else dice.pick([-1], list(range(1, rank - 1)), list(range(1, rank)))
    axes = usual if dice.chance(0.7) else list({dice.axis(x) % rank for _ in range(2)})
    scale, shift = (dice.array(x.shape[-1:]) if dice.chance(0.8) else _operand(dice, x) for _ in range(2))
    formula: Callable[..., Any] = dice.pick(
        lambda x, mean, variance: (x - mean) * tf.math.rsqrt(variance + 0.1),
        lambda x, mean, variance: (x - mean) / tf.sqrt(variance + 0.1),
        lambda x, mean, variance: tf.nn.batch_normalization(x, mean, variance, 0.5, 2.0, 0.1),
        lambda x, mean, variance: (x - mean) / (tf.sqrt(variance + 0.1) + 0.1),
        lambda x, mean, variance: x * tf.math.rsqrt(variance + 0.1) - mean,
    )

    def step(x: Any, _: Any) -> Any:
        sizes = _sizes(x)
        grouped = tf.reshape(x, [*sizes[:-1], groups, sizes[-1] // groups]) if groups else x
        result = formula(grouped, *tf.nn.moments(grouped, axes, keepdims=True))
        return (tf.reshape(result, sizes) if groups else result) * scale + shift

    return step


@_step(2)
def upsampling(dice: Dice, x: Any) -> Step:
    factors = [1, *dice.several(len(x.shape) - 2, 1, 2, 2, 3), dice.pick(1, 1, 1, 2)]
    behind = dice.pick(1, 1, 1, 0)  # tiling an axis in front repeats the whole, and not each element

    def step(x: Any, _: Any) -> Any:
        for axis, factor in enumerate(factors):
            sizes = _sizes(x)
            counts = [factor if index == axis + behind else 1 for index in range(len(sizes) + 1)]
            tiled = tf.tile(tf.expand_dims(x, axis + behind), counts)
            x = tf.reshape(tiled, [*sizes[:axis], sizes[axis] * factor, *sizes[axis + 1 :]]) if factor > 1 else x
        return x

    return step


@_step()
def trimming(dice: Dice, x: Any) -> Step:
    begins, ends = (dice.several(len(x.shape), 0, 0, 1) for _ in range(2))
    return lambda x, _: tf.slice(x, begins, [n - a - b for n, a, b in zip(_sizes(x), begins, ends, strict=True)])


@_step()
def gating(dice: Dice, x: Any) -> Step:
    """Squeeze and excitation."""
    weights = dice.weights([x.shape[-1]] * 2)
    spatial = list(range(1, len(x.shape) - 1))
    target = [-1, *[1] * len(spatial), x.shape[-1]]
    return lambda x, _: x * tf.reshape(tf.sigmoid(tf.reduce_mean(x, spatial) @ weights), target)


@_step(2)
def einsum(dice: Dice, x: Any) -> Step:
    """Its letters come in both cases, so that `a` and `A` are different axes."""
    letters = [str(letter) for letter in dice.random.permutation(list("aAbBcCdD"))]
    *_, new, spare = letters
    own = "".join(letters[: len(x.shape)])
    shuffled = "".join(dice.random.permutation(list(own)))
    weights = dice.weights([x.shape[-1], dice.pick(1, 2, 3)])
    heads = dice.weights([x.shape[-1], 2, 2])
    return dice.pick(
        lambda x, _: tf.einsum(f"{own},{own[-1]}{new}->{shuffled.replace(own[-1], new)}", x, weights),
        lambda x, _: tf.einsum(f"...{own[-1]},{own[-1]}{new}{spare}->...{spare}{new}", x, heads),
        lambda x, _: tf.einsum(f"{own},{own[:-2]}{new}{own[-1]}->{own[:-1]}{new}", x, tf.tanh(x)),
        lambda x, other: tf.einsum(f"{own},{own}->{shuffled[1:]}", x, other),
        lambda x, _: tf.einsum(f"{own}->{shuffled}", x),
    )


@_step(3)
def frames(dice: Dice, x: Any) -> Step:
    """A short-time Fourier transform or its inverse, often with an op of the user's among the frames."""
    length, hop = dice.pick(4, 6, 8), dice.pick(1, 2, 3, 4, 8)
    size, pads_end = dice.pick(8, 8, length), dice.chance(0.3)
    window = dice.array([length])
    among_frames: Callable[[Any], Any] = dice.pick(
        *[lambda f: f, lambda f: f * window] * 2,
        lambda f: f * tf.sigmoid(tf.reduce_mean(f * f, -1, True) - 9),
        lambda f: f * tf.cast(tf.reduce_max(f, -1, True) > 0.321, tf.float32),
        lambda f: tf.clip_by_value(f, -0.8, 0.8) * window,
        lambda f: f[:, :3],
        lambda f: f[:, 1:] * window,
        lambda f: f[..., ::-1],
        lambda f: f + 0.25,
    )
    cut = dice.pick(slice(None), slice(None), slice(None, 21), slice(1, None), slice(None, -1))

    def transform(x: Any, _: Any) -> Any:
        signal = tf.reshape(x, [tf.shape(x)[0], -1])[:, cut]
        spectrum = tf.signal.rfft(among_frames(tf.signal.frame(signal, length, hop, pads_end)), [size])
        return tf.stack([tf.math.real(spectrum), tf.math.imag(spectrum)], -1)

    bins = dice.weights([x.shape[-1], length // 2 + 1])

    def inverse(x: Any, _: Any) -> Any:
        parts = tf.reshape(x, [tf.shape(x)[0], -1, x.shape[-1]]) @ bins
        pieces = among_frames(tf.signal.irfft(tf.complex(parts, parts[..., ::-1]), [length]))
        return tf.signal.overlap_and_add(pieces, hop)[:, cut, None]

    return dice.pick(transform, inverse)


@_step()
def masking(dice: Dice, x: Any) -> Step:
    hidden = dice.array(x.shape[-1:]) > 0
    hidden[0] = False
    value = dice.pick(-1e4, -1e9, -np.inf)
    return dice.pick(
        lambda x, _: tf.nn.softmax(tf.where(hidden, value, x)),
        lambda x, _: tf.nn.softmax(x + np.where(hidden, value, 0).astype(np.float32)),
        lambda x, _: tf.reduce_max(tf.where(hidden, value, x), -1, True),
    )


@_step(2)
def valid_stack(dice: Dice, x: Any) -> Step:
    """It is enlarged first, so that small inputs pass. The smallest ones leave it empty."""
    rank = len(x.shape) - 2
    filters = [dice.weights([*[3] * rank, x.shape[-1], x.shape[-1]]) for _ in range(dice.pick(1, 2, 3))]
    pool = dice.pick(tf.nn.max_pool, tf.nn.avg_pool)
    repeats = [1, *[dice.pick(1, 3, 5) if rank < 3 else 1] * rank, 1]

    def step(x: Any, _: Any) -> Any:
        x = tf.tile(x, repeats)
        for weights in filters:
            x = pool(tf.nn.convolution(x, weights, padding="VALID"), 2, 2, "VALID")
        return x

    return step


@_step()
def scattering(dice: Dice, x: Any) -> Step:
    """Several updates land on one place."""
    scatter: Step = dice.pick(
        lambda flat, places: tf.scatter_nd(places, flat, tf.shape(flat)),
        lambda flat, places: tf.tensor_scatter_nd_add(flat, places, flat),
        lambda flat, places: tf.tensor_scatter_nd_sub(flat, places, flat),
        lambda flat, places: tf.tensor_scatter_nd_max(-flat, places, flat),
    )
    row, together = dice.pick([], [x.shape[-1]]), dice.pick(1, 2, 3)

    def step(x: Any, _: Any) -> Any:
        flat = tf.reshape(x, [-1, *row])
        places = tf.range(tf.shape(flat)[0]) // together
        return tf.reshape(scatter(flat, places[:, None]), _sizes(x))

    return step


@_step()
def cropping(dice: Dice, x: Any) -> Step:
    boxes = dice.array([dice.pick(1, 2), 4]) * 0.7 + 0.5
    size = dice.pick(list(x.shape[1:3]), dice.several(2, 1, 2, 3, 5))
    options = {"method": dice.pick("bilinear", "nearest"), "extrapolation_value": dice.pick(0.0, 0.5)}
    return lambda x, _: tf.image.crop_and_resize(x, boxes, [0] * len(boxes), size, **options)


@_step()
def splitting(dice: Dice, x: Any) -> Step:
    axis, sizes = dice.axis(x), dice.pick([-1, 1], [1, -1], [1, -1, 1])
    part = dice.below(len(sizes))
    return dice.pick(
        lambda x, _: tf.split(x, sizes, axis)[part],
        lambda x, _: x + tf.eye(tf.shape(x)[-2], tf.shape(x)[-1]),
    )


@_step()
def control_flow(dice: Dice, x: Any) -> Step:
    inner = dice.pick(transposed_convolution, convolution, with_a_constant, activation, pooling, normalisation)(dice, x)
    limit = dice.pick(-1e6, 1e6)

    def branch(x: Any, other: Any) -> Any:
        return tf.cond(tf.reduce_max(x) > limit, lambda: inner(x, other), lambda: inner(-x, other) + 1)

    def loop(x: Any, other: Any) -> Any:
        start = inner(x, other)
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.tanh(y) + inner(x, other)), (0, start))[1]

    return dice.pick(branch, loop)
