"""What a patch is, and the guards that keep it out of other people's conversions."""

from __future__ import annotations

import enum
import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tf2onnx_ctpad.common.constants import DOMAIN, PLUGIN_VERSION
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad_handlers import Graph


class Guard(enum.Enum):
    # While a model is being read, its graphs do not know their opsets yet. Outside our own calls, such a patch only
    # takes notes.
    NOTES_ONLY = enum.auto()
    OUR_OPSET = enum.auto()  # its first argument belongs to a conversion that has `ctpad:1`
    OUR_CALL = enum.auto()  # it is in place only while one of our own functions runs, and acts only on that thread


@dataclass(frozen=True)
class Patch:
    owner: Any  # a module or class of tf2onnx
    name: str
    parameters: tuple[str, ...]  # those that we count on
    guard: Guard
    replacement: Callable[..., Any]  # it takes the original, and then the original's arguments
    reason: str

    def around(self, original: Callable[..., Any]) -> Callable[..., Any]:
        installer = threading.get_ident()

        def acts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            if self.guard is Guard.OUR_OPSET:
                return has_our_opset(args[0] if args else next(iter(kwargs.values())))
            return self.guard is Guard.NOTES_ONLY or threading.get_ident() == installer

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.replacement(original, *args, **kwargs) if acts(args, kwargs) else original(*args, **kwargs)

        return patched


def has_our_opset(subject: Graph) -> bool:
    """`subject` is a graph, or an optimiser that is working on one."""
    graph: Graph = getattr(subject, "_g", subject)
    while graph.parent_graph:
        graph = graph.parent_graph
    versions = {opset.version for opset in graph.extra_opset or () if opset.domain == DOMAIN}
    if unknown := versions - {PLUGIN_VERSION}:
        raise CtpadError(f"there is no opset {DOMAIN}:{unknown.pop()}. Use {DOMAIN}:{PLUGIN_VERSION}")
    return bool(versions)


def argument(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What a call of `function` passes as `name`."""
    return inspect.signature(function).bind(*args, **kwargs).arguments.get(name)
