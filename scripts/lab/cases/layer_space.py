"""Every legal TensorFlow transposed convolution as a seeded draw, and a NumPy oracle for it.

The oracle is written from the definition, and shares no code with the package.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Ints = tuple[int, ...]


def scatter(
    x: Array, w: Array, bias: Array | None, strides: Ints, dilations: Ints, begins: Ints, out: Ints, groups: int
) -> Array:
    """Input i times tap j lands on output i * stride + j * dilation - begin. Layouts are ONNX's; sums are float64."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    grouped_x, grouped_w = (
        x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:]),
        w.reshape(groups, -1, *w.shape[1:]),
    )
    result = np.zeros((len(x), groups, w.shape[1], *out))
    for index, tap in enumerate(itertools.product(*map(range, w.shape[2:]))):
        products = np.einsum("ngi...,gio->ngo...", grouped_x, grouped_w.reshape(*grouped_w.shape[:3], -1)[..., index])
        targets = [
            np.arange(n) * s + j * d - b
            for n, s, j, d, b in zip(x.shape[2:], strides, tap, dilations, begins, strict=True)
        ]
        inside = [(target >= 0) & (target < size) for target, size in zip(targets, out, strict=True)]
        landing = np.ix_(*(target[keep] for target, keep in zip(targets, inside, strict=True)))
        result[(..., *landing)] += products[(..., *np.ix_(*inside))]
    result = result.reshape(len(x), groups * w.shape[1], *out)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(out))


def relative_error(actual: Array, expected: Array) -> float:
    """Infinite when the shapes differ, and NaN when only one side has a NaN, so that `< limit` fails for both."""
    if actual.shape != expected.shape:
        return float("inf")
    errors = np.abs(actual.astype(np.float64) - expected)
    return float(errors.max(initial=0) / max(np.abs(expected).max(initial=0), 1e-3))


LIMITS = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}  # on relative_error, for one layer


@dataclass(frozen=True)
class Spec:
    seed: int
    batch: int
    groups: int
    in_channels: int
    out_channels: int
    depthwise: bool
    sizes: Ints
    out: Ints
    kernel: Ints
    strides: Ints
    dilations: Ints
    padding: str
    explicit: tuple[tuple[int, int], ...]
    channels_first: bool
    has_bias: bool
    dtype: str
    knowledge: str  # "static", "any batch", "any size", "size as input" or "fixed output"
    filter_kind: str  # "constant" or "computed"
    nesting: str  # "none", "cond", "while" or "map_fn"
    opset: int

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def begins(self) -> Ints:
        """The leading pads of the forward convolution, whose gradient this layer is."""
        if self.padding != "SAME":
            return tuple(before for before, _ in self.explicit)
        axes = zip(self.out, self.kernel, self.strides, self.dilations, strict=True)
        return tuple(max((-(-out // s) - 1) * s + (k - 1) * d + 1 - out, 0) // 2 for out, k, s, d in axes)

    def values(self, shape: Ints, salt: int) -> Array:
        return np.random.default_rng([self.seed, salt]).uniform(-1, 1, shape).astype(self.dtype)

    @property
    def weights(self) -> Array:
        return self.values((self.in_channels, self.out_channels // self.groups, *self.kernel), 1)

    @property
    def bias(self) -> Array | None:
        return self.values((self.out_channels,), 2) if self.has_bias else None

    @property
    def x(self) -> Array:
        """Channels first, as are `expected` and `weights`."""
        return self.values((self.batch, self.in_channels, *self.sizes), 3)

    @property
    def expected(self) -> Array:
        return scatter(
            self.x, self.weights, self.bias, self.strides, self.dilations, self.begins, self.out, self.groups
        )

    def arranged(self, value: Array) -> Array:
        return value if self.channels_first else np.ascontiguousarray(np.moveaxis(value, 1, -1))

    def shape(self, batch: Any, channels: Any, sizes: Any) -> list[Any]:
        return [batch, channels, *sizes] if self.channels_first else [batch, *sizes, channels]

    def feed(self) -> dict[str, Array]:
        sizes = {"sizes": np.array(self.out, np.int32)} if self.knowledge == "size as input" else {}
        return {"x": self.arranged(self.x), **sizes}

    def at_every_size(self) -> list[Spec]:
        """This layer at the other sizes that the same converted model must take."""
        others = [self] if self.knowledge == "static" else [self, replace(self, batch=self.batch + 1)]
        if self.knowledge in ("any size", "size as input"):
            out = tuple(size + 2 * stride for size, stride in zip(self.out, self.strides, strict=True))
            others.append(replace(self, sizes=tuple(size + 2 for size in self.sizes), out=out))
        for step in (1, 2) if self.knowledge == "size as input" else ():
            out = tuple(size + step for size in self.out)
            others.append(replace(self, sizes=self.input_sizes(out), out=out))
        return others

    def input_sizes(self, out: Ints) -> Ints:
        """What the forward convolution gives for an input of size `out`."""
        axes = zip(out, self.kernel, self.strides, self.dilations, self.explicit, strict=True)
        same = self.padding == "SAME"
        return tuple(-(-o // s) if same else (o + sum(pads) - (k - 1) * d - 1) // s + 1 for o, k, s, d, pads in axes)


def draw(seed: int) -> Spec:
    random = np.random.default_rng(seed)

    def pick(*options: Any) -> Any:
        return options[random.integers(len(options))]

    rank = pick(1, 2, 2, 2, 3)
    depthwise = rank == 2 and pick(True, *[False] * 6)
    groups = pick(2, 3) if depthwise else pick(1, 1, 1, 2, 3)
    strides = tuple(pick(1, 2, 2, 3, 4) for _ in range(rank))
    padding = pick("SAME", "SAME", "VALID", "EXPLICIT" if rank == 2 else "SAME")
    knowledge = pick("static", "any batch", "any size", "any size", "size as input", "fixed output")
    nesting = pick(*["none"] * 7, "cond", "while", "map_fn")
    spec = Spec(
        seed=seed,
        batch=pick(1, 2),
        groups=groups,
        in_channels=groups * pick(1, 2, 3),
        out_channels=groups * (1 if depthwise else pick(1, 2, 3)),
        depthwise=depthwise,
        sizes=(),
        out=(),
        kernel=tuple(pick(1, 2, 3, 3, 4, 5) for _ in range(rank)),
        strides=strides[:1] * 2 if depthwise else strides,
        dilations=tuple(1 if depthwise else pick(1, 1, 1, 2, 3) for _ in range(rank)),
        padding=padding,
        explicit=tuple((pick(0, 1, 2, 3), pick(0, 1, 2, 3)) if padding == "EXPLICIT" else (0, 0) for _ in range(rank)),
        channels_first=pick(False, False, True),
        has_bias=pick(True, False),
        dtype=pick(*["float32"] * 6, "float16", "float64"),
        knowledge=knowledge,
        filter_kind=pick("constant", "constant", "constant", "computed"),
        nesting=nesting,
        opset=pick(13, 15, 18)
        if nesting != "none"
        else pick(10 if knowledge == "size as input" else 9, 10, 11, 13, 15, 18),
    )
    out = tuple(pick(*range(1, 10)) for _ in range(rank))
    while min(sizes := spec.input_sizes(out)) < 1:
        out = tuple(size + (n < 1) * pick(1, 2, 3) for size, n in zip(out, sizes, strict=True))
    # Without constant weights a float64 layer stays a ConvTranspose, which onnxruntime cannot run on a CPU.
    plain = {"filter_kind": "constant", "nesting": "none"} if spec.dtype == "float64" else {}
    return replace(spec, sizes=sizes, out=out, **plain)  # type: ignore[arg-type]
