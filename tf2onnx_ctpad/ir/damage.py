"""Turning what a damaged model makes our code raise into an error that names the damage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
from google.protobuf.message import Error as ProtobufError
from onnx import ModelProto

from tf2onnx_ctpad.errors import CtpadError, summary

# A node that breaks its op's rules ends in one of these, wherever it is first read.
_SYMPTOMS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)
_VERDICTS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


@contextmanager
def blaming_damage(model: ModelProto) -> Iterator[None]:
    """No file is checked beforehand, since runtimes take many that ONNX's checker rejects."""
    try:
        yield
    except CtpadError:
        raise
    except (*_SYMPTOMS, *_VERDICTS, ProtobufError, StopIteration, MemoryError) as error:
        cause = _objection(model) or f"{type(error).__name__}: {summary(error)}"
        raise CtpadError(f"the model is damaged, or has a form that we cannot read: {cause}") from error


def _objection(model: ModelProto) -> str | None:
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (*_SYMPTOMS, *_VERDICTS, ProtobufError) as error:
        return summary(error)
    return None
