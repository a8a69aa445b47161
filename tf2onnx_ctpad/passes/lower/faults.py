"""The table of valid nodes on which a runtime crashes, fails or gives wrong values.

`audit` and `check` report them. `convert`, `fix` and our sessions replace them by nodes that compute the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnx import NodeProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.rules import Rule
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.fourier_layers import is_fourier_layer
from tf2onnx_ctpad.passes.job import Lowering
from tf2onnx_ctpad.passes.lower import cuda, guards, instance_norm, int8, pooling, scatter, tf32
from tf2onnx_ctpad.targets import Feature

Rewrite = Callable[[Scope, Sequence[NodeProto]], None]  # It queues the edits for all of a scope's faulty nodes.


@dataclass(frozen=True)
class Fault:
    kind: str
    where: Feature  # The targets that have this meet the fault.
    message: str
    applies: Callable[[Scope, NodeProto], bool]
    rewrite: Rewrite | None
    remedy: str | None = None  # What helps where there is no rewrite.
    is_error: bool = True  # Otherwise it takes an unusual input or processor.
    # If given, the other passes would spoil the rewrite. So they first take it back by this, and it comes after them.
    undo: Rule | None = None


def each(rewrite: Callable[[Scope, NodeProto, Builder], object]) -> Rewrite:
    """Replace each node by those that `rewrite` builds, of which the last gives the result."""

    def rewrite_all(scope: Scope, nodes: Sequence[NodeProto]) -> None:
        for node in nodes:
            build = scope.builder(f"{scope.name_of(node)}/lowered")
            rewrite(scope, node, build)
            scope.replace(node, build.finish(node.output[0]))

    return rewrite_all


_OLD_CUDA = "the CUDA provider of onnxruntime 1.23 and 1.26"
_NO_VOLUME = "the CUDA provider's Upsample does not take a volume, so the run fails"
_ONE_PIXEL = "at a batch above 1, the CUDA provider's InstanceNormalization gives NaN for a single pixel"
_AS_FLOATS = f"{_OLD_CUDA} combines these integers as if their bits were floats"

# fmt: off
UNNAMED_BIAS = Fault(
    "no-bias-crash", Feature.GPU,
    f"it has no bias, in a form that crashes {_OLD_CUDA} (for a `kernel` layer, when the kernel library is absent)",
    cuda.has_unnamed_bias, each(cuda.name_the_bias))
TF32_FOURIER = Fault(
    "needs-tf32-off", Feature.GPU,
    "it computes a Fourier transform, whose quiet frequencies are lost under TF32, which is on by default",
    lambda scope, node: is_fourier_layer(scope, node) and tf32.can_split(scope, node),
    each(tf32.split_operands), undo=tf32.join_operands)
SATURATING_INT8 = Fault(
    "int8-saturates", Feature.ONNXRUNTIME,
    "on an x86 processor without VNNI, onnxruntime's products with these int8 weights saturate, and can be far off",
    int8.has_signed_weights, int8.make_unsigned, is_error=False)
# Only our own sessions meet this one, since they set that entry for the fault above.
UNNAMED_ZERO_POINT = Fault(
    "no-zero-point-crash", Feature.ONNXRUNTIME,
    "onnxruntime's session entry for exact int8 products reads a zero point that is not there, and can abort",
    int8.lacks_a_zero_point, each(int8.name_the_zero_point))

# A node has the first of these that applies to it.
FAULTS = [
    UNNAMED_BIAS,
    Fault("fails-on-cuda", Feature.GPU,
          f"the CUDA provider cannot normalise a tensor of over {cuda.MOST_NORMALISED_AXES} axes, so the run fails",
          cuda.normalises_too_many_axes, each(cuda.normalise_at_rank_3)),
    Fault("fails-on-cuda", Feature.GPU, _NO_VOLUME, cuda.repeats_a_volume, each(cuda.upsample_by_tiling)),
    Fault("fails-on-cuda", Feature.GPU, f"{_NO_VOLUME}. From opset 10 on, Resize takes its place",
          cuda.upsamples_a_volume, None, "export the model again at a later opset"),
    Fault("float16-variance", Feature.GPU,
          "at a batch above 1, the CUDA provider's float16 InstanceNormalization overflows at a deviation above 256, "
          "and can give NaN on a blank image",
          cuda.has_float16_variance, each(cuda.compute_in_float32)),
    Fault("one-pixel-variance", Feature.CUDA, _ONE_PIXEL,
          instance_norm.has_one_pixel, instance_norm.fold_batch_into_channels, undo=instance_norm.unfold_batch),
    Fault("one-pixel-variance", Feature.CUDA, f"{_ONE_PIXEL}, which a small input gives it",
          instance_norm.may_have_one_pixel, instance_norm.fold_batch_into_channels, is_error=False,
          undo=instance_norm.unfold_batch),
    Fault("computed-weights", Feature.CHANNELS_LAST,
          f"under prefer_nhwc=1, {_OLD_CUDA} misreads computed weights beside a bias",
          cuda.has_computed_weights_and_a_bias, each(cuda.split_off_bias)),
    Fault("padded-pooling", Feature.ONNXRUNTIME,
          "onnxruntime 1.23 and 1.26 fuse the zeros before this MaxPool into its pads, and then pass over them",
          pooling.loses_its_zeros, each(pooling.pad_apart)),
    Fault("padded-pooling", Feature.ONNXRUNTIME,
          "onnxruntime 1.23 fuses the zeros before this AveragePool into it, and then divides its last window wrongly",
          pooling.counts_its_overhang, each(pooling.pad_apart)),
    Fault("padded-pooling", Feature.CUDA,
          f"{_OLD_CUDA} drops the end pad of an AveragePool that counts asymmetric pads",
          pooling.counts_asymmetric_pads, each(pooling.pad_apart)),
    Fault("transposed-resize", Feature.ONNXRUNTIME,
          "onnxruntime's optimiser moves the Transpose before this Resize behind it, and the run then fails",
          guards.follows_a_transpose, each(guards.keep_apart), undo=guards.drop_reshape),
    Fault("integer-scatter", Feature.CUDA, _AS_FLOATS,
          scatter.can_combine_as_doubles, each(scatter.combine_as_doubles)),
    Fault("integer-scatter", Feature.CUDA, _AS_FLOATS, scatter.combines_integers, None, "scatter int32 or floats"),
    Fault("tensorrt-refuses", Feature.TENSORRT, "TensorRT-RTX has no scatter with a reduction",
          scatter.can_combine_in_rounds, each(scatter.combine_in_rounds)),
    Fault("tensorrt-refuses", Feature.TENSORRT, "TensorRT needs int8 weights",
          int8.has_shifted_weights, int8.make_signed),
    SATURATING_INT8,
    Fault("empty-input-aborts", Feature.ONNXRUNTIME,
          "on an empty input, onnxruntime's kernel for it aborts the process or forgets the first state",
          guards.may_get_an_empty_input, guards.refuse_empty_inputs, is_error=False, undo=guards.drop_guard),
    TF32_FOURIER,
]
# fmt: on
UNDOINGS = list({fault.undo.rewrite: fault.undo for fault in FAULTS if fault.undo}.values())


def faults_under(features: Feature) -> list[Fault]:
    return [fault for fault in FAULTS if fault.where in features]


def find_faults(root: Scope, faults: Sequence[Fault]) -> Iterator[tuple[Scope, NodeProto, Fault]]:
    for scope, node in root.walk():
        if fault := next((fault for fault in faults if node.input and fault.applies(scope, node)), None):
            yield scope, node, fault


def repair(root: Scope, faults: Sequence[Fault]) -> None:
    found = defaultdict(list)
    for scope, node, fault in find_faults(root, faults):
        if fault.rewrite:
            found[scope, fault.rewrite].append(node)
    for (scope, rewrite), nodes in found.items():
        rewrite(scope, nodes)


def repair_early(root: Scope, job: Lowering) -> None:
    repair(root, [fault for fault in faults_under(job.target.features) if not fault.undo])


def repair_last(root: Scope, job: Lowering) -> None:
    repair(root, [fault for fault in faults_under(job.target.features) if fault.undo])
