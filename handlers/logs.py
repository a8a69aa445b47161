"""Passing on what tf2onnx only logs, since most of its warnings mean that the model may be wrong."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tf2onnx_ctpad.errors import summary, warn

# These messages say nothing about the result, or we report them in other words.
_NOISE = (
    *("not specified", "value is empty string", "Cannot infer shape", "Failed to infer shapes", "missing output shape"),
    *("Replacing scalar output shape", "Error loading model into tflite", "shape mismatch between caller", "SKIP"),
    *("Tensorflow op [", "Unsupported ops", "Failed to convert", "infer a inexistent node", "dtype should not be None"),
    *("only support float32 type for Gemm", "have different ranks", "isn't the part of bi-rnn", "Removed %s"),
    *("TF freezing failed", "Failed to apply", "Could not parse attributes for custom op"),
)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: dict[str, None] = {}
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread and not any(text in str(record.msg) for text in _NOISE):
            self.messages[summary(Exception(record.getMessage()))] = None


@contextmanager
def warnings_passed_on() -> Iterator[None]:
    """Reissue tf2onnx's warnings at the end, since one that is set to raise would be swallowed inside tf2onnx."""
    logger = logging.getLogger("tf2onnx")
    collector = _Collector()
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
    for message in collector.messages:
        warn(f"tf2onnx says: {message}")
