"""Every op handler of ours, and which handler a conversion gets for each of those ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tf2onnx import constants, handler, onnx_opset, tflite_handlers

from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.compatibility import moved
from tf2onnx_ctpad_handlers.idioms.conv_transpose import SPATIAL_RANKS
from tf2onnx_ctpad_handlers.idioms.registry import IDIOMS
from tf2onnx_ctpad_handlers.ops import (
    activations,
    batch_norm,
    colour,
    convolution,
    crop_and_resize,
    diagonal,
    doubling,
    einsum,
    fake_quant,
    flips,
    integers,
    pooling,
    random_ops,
    resize,
    scatter,
    select,
    shape_n,
    split,
    strided_slice,
    warps,
)
from tf2onnx_ctpad_handlers.ops.op import Op, as_stock_handler


def _emit_idiom(op: Op) -> None:
    match = state.current().matches[op.node]
    assert match.idiom.emit is not None
    match.idiom.emit(op, match.found)


def _refuse_unmatched(op: Op) -> None:
    """The idiom takes every transposed convolution. This handler only keeps stock's faulty one from ever running."""
    op.refuse("was not matched, so the internals of tf2onnx have moved")


_FAMILIES: list[tuple[Callable[[Op], None], list[str]]] = [
    (_emit_idiom, [idiom.op_type for idiom in IDIOMS if idiom.emit]),
    (_refuse_unmatched, list(SPATIAL_RANKS)),
    (convolution.convolution, ["Conv2D", "Conv3D", "DepthwiseConv2dNative"]),
    (convolution.bias_add, ["BiasAdd"]),
    (convolution.extract_patches, ["ExtractImagePatches"]),
    (pooling.pooling, ["MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D"]),
    (batch_norm.fused_batch_norm, ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"]),
    (resize.nearest, ["ResizeNearestNeighbor"]),
    (resize.interpolate, ["ResizeBilinear", "ResizeBicubic"]),
    (resize.area, ["ResizeArea"]),
    (random_ops.uniform, ["RandomUniform"]),
    (random_ops.uniform_integers, ["RandomUniformInt"]),
    (random_ops.normal, ["RandomStandardNormal"]),
    (random_ops.truncated_normal, ["TruncatedNormal"]),
    (resize.scale_and_translate, ["ScaleAndTranslate"]),
    (activations.erfc, ["Erfc"]),
    (activations.expm1, ["Expm1"]),
    (activations.log1p, ["Log1p"]),
    (activations.atan, ["Atan"]),
    (activations.atan2, ["Atan2"]),
    (
        fake_quant.fake_quant,
        ["FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"],
    ),
    (fake_quant.quantize_and_dequantize, [f"QuantizeAndDequantizeV{version}" for version in (2, 3, 4)]),
    (colour.colour, list(colour.FORMULAS)),
    (doubling.cumulative_product, ["Cumprod"]),
    (doubling.search_sorted, ["LowerBound", "UpperBound"]),
    (doubling.bucketize, ["Bucketize"]),
    (doubling.unravel_index, ["UnravelIndex"]),
    (flips.reverse, ["ReverseV2"]),
    (warps.projective_transform, ["ImageProjectiveTransformV2", "ImageProjectiveTransformV3"]),
    (integers.floor_mod, ["FloorMod"]),
    (integers.floor_divide, ["FloorDiv"]),
    (integers.compare, list(integers.COMPARISONS)),
    (strided_slice.strided_slice, ["StridedSlice"]),
    (integers.one_hot, ["OneHot"]),
    (select.select, ["Select", "SelectV2"]),
    (crop_and_resize.crop_and_resize, ["CropAndResize"]),
    (diagonal.matrix_diagonal, ["MatrixDiag", "MatrixDiagV2", "MatrixDiagV3"]),
    (diagonal.set_diagonal, ["MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3"]),
    (diagonal.band_part, ["MatrixBandPart"]),
    (einsum.einsum, ["Einsum"]),
    (scatter.scatter, list(scatter.COMBINATIONS)),
    (split.split, ["SplitV"]),
    (shape_n.shape_n, ["ShapeN"]),
]
HANDLERS = {op_type: as_stock_handler(convert) for convert, op_types in _FAMILIES for op_type in op_types}


def chosen_handlers(ops_mapping: dict[str, Any], opset: int) -> tuple[dict[str, Any], set[str]]:
    """Return `ops_mapping` with the user's own handlers ahead of ours, and the ops that have such a handler."""
    standard = {}
    for handlers in handler.tf_op.get_opsets()[constants.ONNX_DOMAIN][: opset + 1]:
        standard.update(handlers)
    # Registering with @tf_op and no domain puts a handler among stock's, where ours would shadow it.
    chosen = ops_mapping | {
        op_type: entry
        for op_type, entry in standard.items()
        if op_type not in SPATIAL_RANKS and _is_ours(ops_mapping, op_type) and not _is_stocks(entry[0])
    }
    for op_type in SPATIAL_RANKS:
        if op_type not in chosen or _is_stocks(chosen[op_type][0]):
            raise moved(f"it does not choose our handler for {op_type}")
    brought = {op for op, (function, _) in chosen.items() if not _is_ours(chosen, op) and not _is_stocks(function)}
    return chosen, brought


def _is_ours(ops_mapping: dict[str, Any], op_type: str) -> bool:
    return op_type in ops_mapping and inspect.unwrap(ops_mapping[op_type][0]) is HANDLERS.get(op_type)


def _is_stocks(function: Callable[..., Any]) -> bool:
    module = inspect.getmodule(inspect.unwrap(function))
    return module is not None and module.__package__ in (onnx_opset.__package__, tflite_handlers.__package__)
