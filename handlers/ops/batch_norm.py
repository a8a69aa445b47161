"""FusedBatchNorm. Stock normalises with the moving statistics even where TensorFlow uses those of the batch."""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad_handlers.ops.op import Op


def fused_batch_norm(op: Op) -> None:
    rank = len(op.attribute("data_format", "NHWC"))
    dtype = op.dtype(1)  # This is float32 even where the data is float16.
    data = op.to_onnx_layout(op.cast(0, dtype), rank)
    epsilon = op.attribute("epsilon", 1e-4)
    is_read = [bool(op.graph.find_output_consumers(name)) for name in op.node.output]
    if any(is_read[3:]):
        op.refuse("hands its inner results to a gradient, which cannot be converted")
    if op.attribute("is_training", 1):
        value, statistics = _with_batch_statistics(op, data, rank, epsilon, any(is_read[1:3]))
    else:
        value = op.main("BatchNormalization", data, *op.inputs[1:], epsilon=epsilon)
        statistics = op.inputs[3:] if any(is_read[1:3]) else []
    value = op.to_own_layout(value, rank)
    op.finish(value if op.dtype() == dtype else op.build.cast(value, op.dtype()), *statistics)


def _with_batch_statistics(op: Op, data: str, rank: int, epsilon: float, report: bool) -> tuple[str, list[str]]:
    """Return the normalised data, and with `report` also the new moving mean and variance."""
    build = op.build
    axes = [0, *range(2, rank)]
    mean = build.reduce("ReduceMean", data, axes)
    centred = build.op("Sub", data, mean)
    variance = build.reduce("ReduceMean", build.op("Mul", centred, centred), axes)
    scale, offset = (build.unsqueeze(name, axes) for name in op.inputs[1:3])
    deviation = build.op("Sqrt", build.op("Add", variance, build.number(epsilon, op.dtype(1))))
    value = op.main("Add", build.op("Mul", centred, build.op("Div", scale, deviation)), offset)
    if not report:
        return value, []

    sizes = build.cast(build.op("Gather", build.op("Shape", data), build.integers(axes)), TensorProto.FLOAT)
    count = build.reduce("ReduceProd", sizes, [0])
    freedom = build.op("Max", build.op("Sub", count, build.number(1)), build.number(1))
    unbiased = build.op("Mul", variance, build.op("Div", count, freedom))
    statistics = [build.squeeze(name, axes) for name in (mean, unbiased)]
    factor = op.attribute("exponential_avg_factor", 1.0)
    if factor != 1:
        statistics = [
            build.op("Add", build.op("Mul", new, build.number(factor)), build.op("Mul", old, build.number(1 - factor)))
            for new, old in zip(statistics, op.inputs[3:], strict=True)
        ]
    return value, statistics
