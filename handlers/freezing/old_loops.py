"""TensorArrays in TensorFlow 1's loops. Stock stacks their values as they come, whatever their indices and number."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf2onnx_ctpad.errors import LayerError

# Each op that writes has the position of the input that the loop carries.
_WRITES = {"TensorArrayWriteV3": 3, "TensorListSetItem": 0}


def refuse_unordered_writes(graph: Any) -> None:
    """Raise unless each array is written at a counter, in a loop that no value can end before the array is full."""
    for write in (op for op in graph.get_operations() if op.type in _WRITES):
        switch = _before(write.inputs[_WRITES[write.type]], "Identity")
        if switch.type != "Switch" or switch.inputs[1].op.type != "LoopCond":
            continue
        size = _size(_before(switch.inputs[0].op.inputs[0], "Enter", "Identity"))
        is_full = size == 0 or _only_counts(switch.inputs[1].op.inputs[0])
        is_last_value = size == 1 and tf.get_static_value(write.inputs[1]) == 0  # Its reader takes the last item.
        if not is_full or not (_is_counter(write.inputs[1]) or is_last_value):
            raise LayerError(
                write.name,
                "this TensorFlow 1 loop is not proved to fill its TensorArray once and in order. "
                "Export the model as a TensorFlow 2 SavedModel, whose loops may write in any order",
            )


def _before(tensor: Any, *passing: str) -> Any:
    while tensor.op.type in passing:
        tensor = tensor.op.inputs[0]
    return tensor.op


def _size(array: Any) -> Any:
    position = {"TensorArrayV3": 0, "TensorListReserve": 1}.get(array.type)
    return None if position is None else tf.get_static_value(array.inputs[position])


def _constant(tensor: Any) -> Any:
    return tf.get_static_value(_before(tensor, "Enter", "Identity").outputs[0])


def _is_counter(tensor: Any) -> bool:
    merge = _before(tensor, "Identity", "Switch")
    if merge.type != "Merge" or _constant(merge.inputs[0]) != 0:
        return False
    step = _before(merge.inputs[1], "NextIteration", "Identity")
    is_sum = step.type in ("Add", "AddV2")
    return is_sum and any(
        _before(own, "Identity", "Switch") is merge and _constant(other) == 1
        for own, other in (step.inputs, step.inputs[::-1])
    )


def _only_counts(condition: Any) -> bool:
    test = _before(condition, "Identity")
    if test.type == "LogicalAnd":
        return all(map(_only_counts, test.inputs))
    return test.type == "Less" and _is_counter(test.inputs[0])
