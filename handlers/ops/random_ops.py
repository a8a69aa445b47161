"""Random ops. Stock tf2onnx gives them all one seed, so that two ops of one shape give equal values."""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.ops.op import Op

_EXACT_IN_FLOAT32 = 1 << 24
_RESAMPLINGS = 5  # After this many, fewer than one in 100 million values of a truncated normal is still too far out.


def _random_op(op: Op, op_type: str, number: int = 0) -> str:
    """Add a random op in float32, which every provider has."""
    build = op.build
    seeds = op.attribute("seed", 0), op.attribute("seed2", 0)
    seed = float(hash((*seeds, number)) % _EXACT_IN_FLOAT32) if any(seeds) else _seed_in_a_subgraph(op)
    shape = op.constant(0)
    if shape is not None and shape.size:
        return build.op(op_type, shape=shape.tolist(), seed=seed)
    if shape is not None:
        return build.squeeze(build.op(op_type, shape=[1], seed=seed), [0])
    if build.opset < 9:
        op.refuse("has a shape that is known only at run time, which needs opset 9 or later")
    return build.op(f"{op_type}Like", build.op("ConstantOfShape", op.cast(0, TensorProto.INT64)), seed=seed)


def _seed_in_a_subgraph(op: Op) -> float | None:
    """Return a distinct seed in a subgraph. onnxruntime seeds by position, so two branches would give equal values."""
    return float(next(state.current().subgraph_seeds)) if op.graph._is_subgraph else None


def uniform(op: Op) -> None:
    value = _random_op(op, "RandomUniform")
    if op.result_dtype == TensorProto.FLOAT16:  # Rounding to nearest could give 1, which the range excludes.
        steps = op.build.number(1024)
        value = op.build.op("Div", op.build.op("Floor", op.build.op("Mul", value, steps)), steps)
    op.finish(op.build.cast(value, op.result_dtype))


def uniform_integers(op: Op) -> None:
    build = op.build
    low, high = op.inputs[1:]
    count = build.cast(build.op("Sub", high, low), TensorProto.DOUBLE)
    scaled = build.op("Mul", build.cast(_random_op(op, "RandomUniform"), TensorProto.DOUBLE), count)
    op.finish(build.op("Add", build.cast(scaled, op.result_dtype), low))


def normal(op: Op) -> None:
    op.finish(op.build.cast(_random_op(op, "RandomNormal"), op.result_dtype))


def truncated_normal(op: Op) -> None:
    """TruncatedNormal becomes a chain of Where over RandomNormal, which resamples values beyond two deviations."""
    build = op.build
    if build.opset < 9:
        op.refuse("needs opset 9 or later")
    value = build.number(0)
    for number in range(_RESAMPLINGS + 1):
        sample = _random_op(op, "RandomNormal", number)
        value = build.op("Where", build.op("Less", build.op("Abs", sample), build.number(2)), sample, value)
    op.finish(build.cast(value, op.result_dtype))
