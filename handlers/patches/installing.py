"""Putting our handlers and patches in place."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import tf2onnx.onnx_opset  # noqa: F401  (the domain registered last wins, so stock's must come first)
from tf2onnx import handler

from tf2onnx_ctpad.common.constants import DOMAIN, PLUGIN_VERSION
from tf2onnx_ctpad_handlers.compatibility import internal, warn_if_untested
from tf2onnx_ctpad_handlers.ops.registry import HANDLERS
from tf2onnx_ctpad_handlers.patches.patch import Guard
from tf2onnx_ctpad_handlers.patches.table import PATCHES
from tf2onnx_ctpad_handlers.patches.workarounds import one_at_a_time

_install_lock = threading.Lock()


def install() -> None:
    with _install_lock:
        _install_once()


@functools.cache
def _install_once() -> None:
    originals = [internal(patch.owner, patch.name, *patch.parameters) for patch in PATCHES]  # Patch all or none.
    register = internal(handler.tf_op, "register_handler", "func", "version", "names", "domain")
    for op_type, convert in HANDLERS.items():
        register(convert, PLUGIN_VERSION, [op_type], DOMAIN, {})
    for patch, original in zip(PATCHES, originals, strict=True):
        if patch.guard is not Guard.OUR_CALL:
            setattr(patch.owner, patch.name, patch.around(original))
    warn_if_untested()


@contextmanager
def during_our_call() -> Iterator[None]:
    install()
    with one_at_a_time, ExitStack() as stack:
        for patch in PATCHES:
            if patch.guard is Guard.OUR_CALL:
                original = getattr(patch.owner, patch.name)
                stack.callback(setattr, patch.owner, patch.name, original)
                setattr(patch.owner, patch.name, patch.around(original))
        yield
