"""What a patch is, and the guards that keep it out of other people's conversions."""

from __future__ import annotations

import enum
import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tf2onnx_ctpad.common.constants import DOMAIN, PLUGIN_VERSION
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad_handlers import Graph, state


class Guard(enum.Enum):
    OUR_OPSET = enum.auto()  # its first argument is a graph that has `ctpad:1`
    ASKED_FOR = enum.auto()  # there is no such graph yet, but the conversion that is under way was given `ctpad:1`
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
            if self.guard is Guard.ASKED_FOR:
                return _was_asked_for()
            return threading.get_ident() == installer

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.replacement(original, *args, **kwargs) if acts(args, kwargs) else original(*args, **kwargs)

        return patched


def has_our_opset(graph: Graph) -> bool:
    while graph.parent_graph:
        graph = graph.parent_graph
    return _includes_ours(graph.extra_opset)


def _was_asked_for() -> bool:
    return bool(state.of_our_call()) or _includes_ours(stock_argument("extra_opset"))


def stock_argument(name: str) -> Any:
    """Stock loads a model before it passes its options on, so we look at the function that was given `extra_opset`.

    Wrapping that function would come too late: in `from_keras(..., extra_opset=[register()])`, Python has looked it up
    before `register` runs.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__package__") == "tf2onnx" and "extra_opset" in frame.f_code.co_varnames:
            return frame.f_locals.get(name)
        frame = frame.f_back
    return None


def _includes_ours(opsets: Iterable[Any] | None) -> bool:
    versions = {opset.version for opset in opsets or () if opset.domain == DOMAIN}
    if unknown := versions - {PLUGIN_VERSION}:
        raise CtpadError(f"there is no opset {DOMAIN}:{unknown.pop()}. Use {DOMAIN}:{PLUGIN_VERSION}")
    return bool(versions)


def argument(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What a call of `function` passes as `name`."""
    return inspect.signature(function).bind(*args, **kwargs).arguments.get(name)
