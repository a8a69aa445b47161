"""Random draws. Stock gives them all one seed, so that two draws of one shape are equal."""

from __future__ import annotations

from onnx import TensorProto

from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.ops.op import Op

_EXACT_IN_FLOAT32 = 1 << 24
_REDRAWS = 5  # of a truncated normal. After them, fewer than one value in 100 million is still too far out


def _draw(op: Op, op_type: str, number: int = 0) -> str:
    """In float32, which every provider has."""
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
    """onnxruntime seeds a draw by its position in its own graph, so the draws of two branches would be equal."""
    return float(next(state.current().subgraph_seeds)) if op.graph._is_subgraph else None


def uniform(op: Op) -> None:
    value = _draw(op, "RandomUniform")
    if op.result_dtype == TensorProto.FLOAT16:  # rounding to nearest could give 1, which the range excludes
        steps = op.build.number(1024)
        value = op.build.op("Div", op.build.op("Floor", op.build.op("Mul", value, steps)), steps)
    op.finish(op.build.cast(value, op.result_dtype))


def uniform_integers(op: Op) -> None:
    build = op.build
    low, high = op.inputs[1:]
    count = build.cast(build.op("Sub", high, low), TensorProto.DOUBLE)
    scaled = build.op("Mul", build.cast(_draw(op, "RandomUniform"), TensorProto.DOUBLE), count)
    op.finish(build.op("Add", build.cast(scaled, op.result_dtype), low))


def normal(op: Op) -> None:
    op.finish(op.build.cast(_draw(op, "RandomNormal"), op.result_dtype))


def truncated_normal(op: Op) -> None:
    """Values beyond two deviations are drawn again."""
    build = op.build
    if build.opset < 9:
        op.refuse("needs opset 9 or later")
    value = build.number(0)
    for number in range(_REDRAWS + 1):
        drawn = _draw(op, "RandomNormal", number)
        value = build.op("Where", build.op("Less", build.op("Abs", drawn), build.number(2)), drawn, value)
    op.finish(build.cast(value, op.result_dtype))
