"""Tracking transposes and unit axes as views, so that they cost a node only where something really needs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import NodeProto

from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array, edited
from tf2onnx_ctpad.ir.scope import Scope


@dataclass(frozen=True)
class View:
    """A value as a rearrangement of the tensor `base`: each axis is one of base's, or None for an added unit axis."""

    base: str
    axes: tuple[int | None, ...]

    @property
    def order(self) -> list[int]:
        """The value's axes in the order in which `base` holds them."""
        return [self.axes.index(axis) for axis in range(len(self.axes) - len(self.units))]

    @property
    def units(self) -> list[int]:
        return [index for index, axis in enumerate(self.axes) if axis is None]

    @property
    def is_plain(self) -> bool:
        return self.axes == tuple(range(len(self.axes)))

    def select(self, indices: Sequence[int]) -> View:
        return View(self.base, tuple(self.axes[index] for index in indices))

    def without(self, indices: Sequence[int]) -> View:
        return self.select([index for index in range(len(self.axes)) if index not in indices])

    def after_dropping(self, indices: Sequence[int]) -> tuple[int | None, ...]:
        """Return the axes of the value without `indices`, on a base that has lost them too."""
        kept = self.without(indices).axes
        remaining = sorted(axis for axis in kept if axis is not None)
        return tuple(None if axis is None else remaining.index(axis) for axis in kept)

    def base_axes(self, axes: Sequence[int]) -> list[int] | None:
        """Return `axes` of the value as axes of the base, or None if one of them is an added axis."""
        mapped = [mapped for axis in axes if (mapped := self.axes[axis]) is not None]
        return mapped if len(mapped) == len(axes) else None

    def to_base(self, operand: Array) -> Array | None:
        """Rearrange a constant that broadcasts against the value to broadcast against the base, or return None."""
        if operand.ndim > len(self.axes):
            return None
        full = operand.reshape((1,) * (len(self.axes) - operand.ndim) + operand.shape)
        if any(full.shape[index] != 1 for index in self.units):
            return None
        return full.transpose([*self.order, *self.units]).reshape([full.shape[index] for index in self.order])


class Views:
    """The rewritten nodes of one scope, and the values that exist only as views so far."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.pending: dict[str, View] = {}
        self.edits: list[tuple[NodeProto, Builder]] = []
        self._made: dict[View, str] = {}
        self._published: set[str] = set()
        self._fresh: set[str] = set()
        self._renames: dict[str, str] = {}

    @property
    def build(self) -> Builder:
        return self.edits[-1][1]

    def begin(self, node: NodeProto, prefix: str) -> None:
        """Everything built from now on replaces `node`."""
        self.edits.append((node, self.scope.builder(prefix)))

    def view(self, name: str, rank: int | None = None) -> View | None:
        if name in self.pending:
            return self.pending[name]
        shape = self.scope.shape(name)
        rank = rank if shape is None else len(shape)
        return None if rank is None else View(name, tuple(range(rank)))

    def is_free(self, view: View) -> bool:
        return view.is_plain or view in self._made

    def realise(self, view: View) -> str:
        """Return the name of a tensor that is laid out as `view`, adding the nodes for it once."""
        if not self.is_free(view):
            if view.units:
                self._made[view] = self.build.unsqueeze(self.realise(view.without(view.units)), view.units)
            else:
                self._made[view] = self.build.transpose(view.base, [axis or 0 for axis in view.axes])
            self._fresh.add(self._made[view])
        return self._made.get(view, view.base)

    def actual(self, name: str) -> str:
        return self.realise(self.pending[name]) if name in self.pending else name

    def run_on_base(
        self, node: NodeProto, inputs: list[str], axes: tuple[int | None, ...], /, **attributes: object
    ) -> None:
        """Run `node` on rearranged inputs. Its outputs become views with `axes`."""
        outputs = [self.build.name("out") for _ in node.output]
        self.build.nodes.append(edited(node, inputs, outputs, **attributes))
        self._fresh.update(outputs)
        self.pending.update((name, View(base, axes)) for name, base in zip(node.output, outputs, strict=True))

    def publish(self, name: str) -> None:
        """Make `name` itself exist, for a graph output or a subgraph that reads it."""
        view = self.pending.get(name)
        if view is None or name in self._published:
            return
        self._published.add(name)
        value = self.realise(view)
        if value in self._fresh and value not in self._renames:
            self._renames[value] = name
        else:
            self.build.op("Identity", value)
            self.build.finish(name)

    def apply(self) -> None:
        for original, build in self.edits:
            for node in build.nodes:
                node.input[:] = [self._renames.get(name, name) for name in node.input]
                node.output[:] = [self._renames.get(name, name) for name in node.output]
            self.scope.replace(original, build.nodes)
