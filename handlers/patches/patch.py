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
    OUR_OPSET = enum.auto()  # The patch acts if its first argument is a graph that has `ctpad:1`.
    ASKED_FOR = enum.auto()  # There is no such graph yet, but the conversion that is under way was given `ctpad:1`.
    OUR_CALL = enum.auto()  # The patch is in place only while one of our functions runs, and only for that thread.


@dataclass(frozen=True)
class Patch:
    owner: Any  # A module or class of tf2onnx.
    name: str
    parameters: tuple[str, ...]  # The parameters that we rely on.
    guard: Guard
    replacement: Callable[..., Any]  # It takes the original, and then the original's arguments.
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
    """Return stock tf2onnx's argument `name`, read from the call stack since it loads before passing options on.

    Wrapping the function that takes `extra_opset` would come too late: in `from_keras(..., extra_opset=[register()])`,
    Python has looked it up before `register` runs.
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
    return inspect.signature(function).bind(*args, **kwargs).arguments.get(name)
