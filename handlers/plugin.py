"""The plugin for tf2onnx's own conversion functions. Importing this needs no TensorFlow."""

from __future__ import annotations

import onnx

from tf2onnx_ctpad.common.constants import DOMAIN, PLUGIN_VERSION
from tf2onnx_ctpad.errors import require


def register() -> onnx.OperatorSetIdProto:
    """Install our handlers, and return the opset that switches them on for one conversion.

    Pass it to any stock function as `extra_opset=[tf2onnx_ctpad.register()]`. A conversion without it is unaffected.
    """
    require("tensorflow")
    from tf2onnx_ctpad_handlers.patches.installing import install

    install()
    return onnx.helper.make_opsetid(DOMAIN, PLUGIN_VERSION)
