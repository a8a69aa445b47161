"""Where a file is meant to run. `--help` lists the targets, so this module must import neither NumPy nor onnx."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from tf2onnx_ctpad.common.options import CHANNELS_LAST, FUSED_BIAS, Options
from tf2onnx_ctpad.conv_transpose.strategies import registry
from tf2onnx_ctpad.errors import CtpadError, require_choice, warn_no_effect


class Feature(enum.Flag):
    """A group of passes that only some targets get."""

    NONE = 0
    GPU = enum.auto()  # It runs on a GPU, and so with TF32.
    CUDA = enum.auto()  # onnxruntime's CUDA provider runs it.
    ONNXRUNTIME = enum.auto()  # Any provider of onnxruntime may run it, the CPU's among them.
    TENSORRT = enum.auto()
    GPU_ONLY = enum.auto()  # A rewrite is taken if it spares the CUDA provider work, whatever it does to the CPU's.
    BIAS_APART = enum.auto()  # A transposed convolution's bias is an Add.
    CHANNELS_LAST = enum.auto()  # Ops are written so that they keep the provider's channels-last layout.


@dataclass(frozen=True)
class Target:
    name: str
    strategies: tuple[str, ...]  # A layer gets the first of these that takes it, and otherwise `crop`.
    features: Feature = Feature.NONE
    options: Options = field(default_factory=dict, hash=False)  # The CUDA provider's options to serve with.

    def has(self, feature: Feature) -> bool:
        return feature in self.features


CPU = Target("cpu", ("explicit",), Feature.ONNXRUNTIME)
CUDA = Target("cuda", (registry.DEFAULT,), Feature.ONNXRUNTIME | Feature.GPU | Feature.CUDA)
CUDA_NHWC = Target(
    "cuda-nhwc",
    ("grow", "subpixel"),
    CUDA.features | Feature.GPU_ONLY | Feature.BIAS_APART | Feature.CHANNELS_LAST,
    {CHANNELS_LAST: "1", FUSED_BIAS: "1"},
)
TENSORRT = Target("tensorrt", ("explicit", "subpixel"), Feature.GPU | Feature.TENSORRT)
TARGETS = {target.name: target for target in (CUDA, CUDA_NHWC, TENSORRT, CPU)}
STOCK_TARGETS = ("rs4", "rs5", "rs6", "caffe2", "tensorrt", "nhwc")


def named_target(name: str) -> Target:
    require_choice("target", name, TARGETS)
    return TARGETS[name]


def split_targets(given: str | Sequence[str] | None) -> tuple[Target, list[str]]:
    """Return our target among `given`, and the values that are for tf2onnx. Both know "tensorrt"."""
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else list(given or ())
    ours = [name for name in dict.fromkeys(names) if name in TARGETS]
    if len(ours) > 1:
        raise CtpadError(f"a file has one target, not {' and '.join(ours)}")
    for name in names:
        if name and name not in (*TARGETS, *STOCK_TARGETS):
            warn_no_effect(f"the target {name!r}", f"here. Ours are {', '.join(TARGETS)}")
    return TARGETS[ours[0]] if ours else CUDA, [name for name in names if name in STOCK_TARGETS]
