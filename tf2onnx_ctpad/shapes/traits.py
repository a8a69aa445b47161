"""The one table of what we know about each op. The size rules, the layout pass and float16 all read it.

An op that is missing here is still converted rightly, but sizes and layouts are not followed through it.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tf2onnx_ctpad.common.constants import DOMAIN, KERNEL_OP, OP_VERSION


class Kind(enum.Enum):
    """A class of ops that share their rules."""

    ELEMENTWISE = enum.auto()  # Its inputs broadcast against each other.
    SAME_SHAPE = enum.auto()  # Its first result has the shape of its first input, as in the next three kinds.
    SOFTMAX = enum.auto()
    NORMALISATION = enum.auto()  # It has parameters for each channel.
    QUANTIZER = enum.auto()
    REDUCTION = enum.auto()
    ARG_REDUCTION = enum.auto()
    TOP_K = enum.auto()
    CONVOLUTION = enum.auto()
    TRANSPOSED_CONVOLUTION = enum.auto()
    MATRIX_PRODUCT = enum.auto()
    EINSUM = enum.auto()
    RECURRENT = enum.auto()
    POOLING = enum.auto()
    GLOBAL_POOLING = enum.auto()
    RESIZE = enum.auto()
    TRANSPOSE = enum.auto()
    UNSQUEEZE = enum.auto()
    SQUEEZE = enum.auto()
    RESHAPE = enum.auto()
    FLATTEN = enum.auto()
    DEPTH_TO_SPACE = enum.auto()
    SPACE_TO_DEPTH = enum.auto()
    CONCAT = enum.auto()
    SPLIT = enum.auto()
    STACK = enum.auto()
    UNSTACK = enum.auto()
    SLICE = enum.auto()
    GATHER = enum.auto()
    PAD = enum.auto()
    TILE = enum.auto()
    EXPAND = enum.auto()
    FILL = enum.auto()  # Its first input is the shape of its result.
    RANGE = enum.auto()
    SHAPE = enum.auto()
    SIZE = enum.auto()
    OTHER = enum.auto()


LAYOUT = (Kind.TRANSPOSE, Kind.UNSQUEEZE, Kind.SQUEEZE)
RESHAPING = (Kind.RESHAPE, Kind.FLATTEN, Kind.UNSQUEEZE, Kind.SQUEEZE)  # These keep the elements in their order.
SELECTING = (*RESHAPING, Kind.TRANSPOSE, Kind.DEPTH_TO_SPACE, Kind.SLICE, Kind.GATHER)  # These only copy elements.
PRODUCTS = (Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION, Kind.MATRIX_PRODUCT)
SHAPE_OPS = (Kind.SHAPE, Kind.SIZE)  # These do not read their input's values.

# A local function in one of these domains stands for a single op. Each domain is given with its version.
SINGLE_OP_DOMAINS = {DOMAIN: OP_VERSION}


@dataclass(frozen=True)
class Traits:
    kind: Kind = Kind.OTHER
    float16_opset: int | None = None  # From this opset on, its CUDA kernel takes float16 and is accurate in it.
    is_random: bool = False


# Each row has the traits, then ONNX's ops and then TensorFlow's. A test holds `float16_opset` against the provider.
# fmt: off
_TABLE = [
    (Traits(Kind.ELEMENTWISE, 7),
     "Identity Add Sub Mul Div Sum Max Min Neg Abs Erf Tanh Sigmoid Relu LeakyRelu PRelu Elu Selu Softplus Softsign "
     "HardSigmoid Where",
     "Identity StopGradient Snapshot Add AddV2 AddN Sub Mul Div RealDiv Maximum Minimum Neg Abs Erf Tanh Sigmoid Relu "
     "LeakyRelu Elu Selu Softplus Softsign SelectV2 TFL_PRELU"),
    (Traits(Kind.ELEMENTWISE, 12), "Clip Pow", "ClipByValue Relu6 Pow Square"),
    (Traits(Kind.ELEMENTWISE, 20), "Gelu", "TFL_GELU"),
    (Traits(Kind.ELEMENTWISE),
     "Cast Ceil Floor Round Sign Mod Mean Reciprocal Sqrt Exp Log Celu HardSwish Mish Shrink ThresholdedRelu",
     "Cast Ceil Floor Round Rint Sign Mod FloorMod FloorDiv TruncateDiv DivNoNan MulNoNan SquaredDifference Reciprocal "
     "Sqrt Rsqrt Exp Expm1 Log Log1p Erfc OnesLike ZerosLike TFL_HARD_SWISH"),
    (Traits(Kind.ELEMENTWISE),
     "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh",
     "Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Asinh Acosh Atanh"),
    (Traits(Kind.ELEMENTWISE),
     "Equal Less LessOrEqual Greater GreaterOrEqual IsInf IsNaN Not And Or Xor BitwiseAnd BitwiseOr BitwiseXor",
     "Equal NotEqual Less LessEqual Greater GreaterEqual IsInf IsNan IsFinite LogicalNot LogicalAnd LogicalOr "
     "BitwiseAnd BitwiseOr BitwiseXor"),
    (Traits(Kind.SAME_SHAPE, 7), "LayerNormalization", ""),
    (Traits(Kind.SAME_SHAPE),
     "CumSum LRN LpNormalization Hardmax Trilu ReverseSequence ScatterND ScatterElements CastLike",
     "BiasAdd Cumsum Cumprod LRN ReverseV2 ReverseSequence Roll MatrixBandPart EnsureShape CheckNumerics "
     "TensorScatterUpdate TensorScatterAdd TFL_L2_NORMALIZATION RGBToHSV HSVToRGB AdjustHue AdjustSaturation "
     "AdjustContrastv2 Bucketize"),
    (Traits(Kind.SOFTMAX, 7), "Softmax", "Softmax"),
    (Traits(Kind.SOFTMAX), "LogSoftmax", "LogSoftmax"),
    (Traits(Kind.NORMALISATION, 7), "BatchNormalization", "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"),
    (Traits(Kind.NORMALISATION), "InstanceNormalization", ""),
    (Traits(Kind.QUANTIZER),  # Stock's TFLite handlers put ONNX's two ops among TensorFlow's.
     "QuantizeLinear DequantizeLinear com.microsoft.QuantizeLinear com.microsoft.DequantizeLinear",
     "QuantizeLinear DequantizeLinear TFL_QUANTIZE TFL_DEQUANTIZE FakeQuantWithMinMaxVars FakeQuantWithMinMaxArgs "
     "FakeQuantWithMinMaxVarsPerChannel"),
    (Traits(Kind.REDUCTION),
     "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum "
     "ReduceLogSumExp",
     "Mean Sum Max Min Prod All Any"),
    (Traits(Kind.ARG_REDUCTION), "ArgMax ArgMin", "ArgMax ArgMin"),
    (Traits(Kind.TOP_K), "TopK", "TopKV2"),
    (Traits(Kind.CONVOLUTION), "Conv", "Conv2D Conv3D DepthwiseConv2dNative"),
    (Traits(Kind.TRANSPOSED_CONVOLUTION),
     f"ConvTranspose {DOMAIN}.{KERNEL_OP}",
     "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"),
    (Traits(Kind.MATRIX_PRODUCT), "MatMul Gemm", "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3"),
    (Traits(Kind.EINSUM), "Einsum", "Einsum"),
    (Traits(Kind.RECURRENT), "LSTM GRU RNN", ""),
    (Traits(Kind.POOLING, 7), "MaxPool AveragePool", "MaxPool MaxPool3D AvgPool AvgPool3D"),
    (Traits(Kind.GLOBAL_POOLING, 7), "GlobalAveragePool GlobalMaxPool", ""),
    (Traits(Kind.RESIZE, 7),
     "Resize Upsample",
     "ResizeNearestNeighbor ResizeBilinear ResizeBicubic ResizeArea ScaleAndTranslate"),
    (Traits(Kind.TRANSPOSE, 7), "Transpose", "Transpose"),
    (Traits(Kind.UNSQUEEZE, 7), "Unsqueeze", "ExpandDims"),
    (Traits(Kind.SQUEEZE, 7), "Squeeze", "Squeeze"),
    (Traits(Kind.RESHAPE, 7), "Reshape", "Reshape"),
    (Traits(Kind.FLATTEN, 7), "Flatten", ""),
    (Traits(Kind.DEPTH_TO_SPACE, 7), "DepthToSpace", "DepthToSpace"),
    (Traits(Kind.SPACE_TO_DEPTH, 7), "SpaceToDepth", "SpaceToDepth"),
    (Traits(Kind.CONCAT, 7), "Concat", "ConcatV2 TFL_CONCATENATION"),
    (Traits(Kind.SPLIT, 7), "Split", "Split SplitV"),
    (Traits(Kind.STACK), "", "Pack"),
    (Traits(Kind.UNSTACK), "", "Unpack"),
    (Traits(Kind.SLICE, 7), "Slice", "Slice StridedSlice"),
    (Traits(Kind.GATHER, 7), "Gather", "GatherV2"),
    (Traits(Kind.PAD, 7), "Pad", "Pad PadV2 MirrorPad"),
    (Traits(Kind.TILE, 7), "Tile", "Tile"),
    (Traits(Kind.EXPAND, 7), "Expand", "BroadcastTo"),
    (Traits(Kind.FILL), "ConstantOfShape", "Fill"),
    (Traits(Kind.RANGE), "Range", "Range"),
    (Traits(Kind.SHAPE), "Shape", "Shape ShapeN"),
    (Traits(Kind.SIZE), "Size", "Size"),
    (Traits(Kind.FILL, is_random=True), "", "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal"),
    (Traits(Kind.SAME_SHAPE, is_random=True), "RandomUniformLike RandomNormalLike Bernoulli", ""),
    (Traits(Kind.OTHER, is_random=True), "RandomUniform RandomNormal Multinomial", "Multinomial"),
    (Traits(Kind.SAME_SHAPE), "Dropout", ""),  # It is random only if its third input says so.
]
# fmt: on

UNKNOWN_OP = Traits()
ONNX_OPS = {name: traits for traits, names, _ in _TABLE for name in names.split()}
TENSORFLOW_OPS = {name: traits for traits, _, names in _TABLE for name in names.split()}
