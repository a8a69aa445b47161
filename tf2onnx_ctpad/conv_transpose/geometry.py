"""The padding arithmetic of one spatial axis.

A transposed convolution spreads `n` inputs over a *full* result. Every way of spelling its padding picks a window
of that result, so each spelling is one small function here that returns a `Window`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    kernel: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def full(self, size: int) -> int:
        return (size - 1) * self.stride + self.span


@dataclass(frozen=True)
class Window:
    """What comes off each end of the full result. A negative amount adds positions, which hold the bias alone."""

    begin: int = 0
    end: int = 0

    def __add__(self, other: Window) -> Window:
        return Window(self.begin + other.begin, self.end + other.end)

    def __sub__(self, other: Window) -> Window:
        return Window(self.begin - other.begin, self.end - other.end)

    def output_size(self, axis: Axis, size: int) -> int:
        return axis.full(size) - self.begin - self.end


Windows = tuple[Window, ...]


def flat(windows: Windows) -> list[int]:
    """Return the windows in the order of ONNX's `pads`: every begin, then every end."""
    return [window.begin for window in windows] + [window.end for window in windows]


def tensorflow_input_size(axis: Axis, out: int, pads: Window | None) -> int:
    """Return the only input size for which TensorFlow accepts `out`. `pads` is None for SAME, and zero for VALID."""
    if pads is None:
        return -(-out // axis.stride)
    return (out + pads.begin + pads.end - axis.span) // axis.stride + 1


def tensorflow_window(axis: Axis, size: int, out: int, pads: Window | None) -> Window:
    """Return TensorFlow's window. It depends on `out - size * stride` alone, which is what lets sizes be dynamic."""
    excess = axis.full(size) - out
    begin = max(excess, 0) // 2 if pads is None else pads.begin
    return Window(begin, excess - begin)


def same_begins(axis: Axis) -> list[int]:
    """Return TensorFlow's leading SAME pad for any output size, indexed by `(out - 1) % stride`."""
    return [tensorflow_window(axis, 1, out, None).begin for out in range(1, axis.stride + 1)]


def onnx_window(excess: int, output_padding: int, odd_off_end: bool) -> Window:
    """Return onnxruntime's window when `auto_pad` or `output_shape` drops `excess` positions of the full result."""
    total = max(excess + output_padding, 0)
    begin = total // 2 if odd_off_end else total - total // 2
    return Window(begin, excess - begin)


def onnx_same_excess(axis: Axis, output_padding: int) -> int:
    """Return what onnxruntime drops for SAME. Unlike the specification, it adds nothing if kernel < stride."""
    return max(axis.span - axis.stride, -output_padding)


@dataclass(frozen=True)
class SymmetricPads:
    """Attributes that the CUDA provider accepts, and the window still to be taken from that node's output."""

    pad: int
    output_padding: int
    rest: Window

    @property
    def window(self) -> Window:
        """The window of the node alone, without `rest`."""
        return Window(self.pad, self.pad - self.output_padding)


def symmetric(window: Window, stride: int) -> SymmetricPads:
    """Return the largest equal pads inside `window`. onnxruntime needs `output_padding < stride` at any dilation."""
    pad = max(min(window.begin, window.end + stride - 1), 0)
    output_padding = min(max(pad - window.end, 0), stride - 1)
    return SymmetricPads(pad, output_padding, Window(window.begin - pad, window.end - pad + output_padding))


def is_pads(window: Window, stride: int) -> bool:
    return window.begin >= 0 and window.end > -stride


def with_taps(window: Window, dilation: int, taps: tuple[int, int]) -> Window:
    """Return the window that gives the same output once zero taps are added before and after the kernel."""
    return window + Window(taps[0] * dilation, taps[1] * dilation)


def taps_to_reach(window: Window, stride: int, dilation: int) -> tuple[int, int]:
    """Return the fewest zero taps, before and after the kernel, with which `is_pads` holds."""
    return max(-(window.begin // dilation), 0), max(-((window.end + stride - 1) // dilation), 0)


def taps_to_balance(window: Window, stride: int, dilation: int) -> tuple[int, int] | None:
    """Return the fewest zero taps with which symmetric pads need no crop, or None if the dilation allows none."""
    before, after = taps_to_reach(window, stride, dilation)
    reached = with_taps(window, dilation, (before, after))
    lead = reached.begin - reached.end  # This must end up as an output_padding, in [0, stride).
    taps = before + max(-(lead // dilation), 0), after + max(-((stride - 1 - lead) // dilation), 0)
    return taps if symmetric(with_taps(window, dilation, taps), stride).rest == Window() else None


@dataclass(frozen=True)
class Polyphase:
    """A forward convolution whose `stride` results for each position, interleaved, are the transposed one's."""

    kernel: int
    pads: Window
    slots: tuple[tuple[int, int], ...]  # Each original tap's phase, and its index in the forward kernel.
    rest: Window


def polyphase(axis: Axis, window: Window) -> Polyphase:
    # Tap j carries input i to output (i + shift) * stride + phase.
    moves = [divmod(tap * axis.dilation - window.begin, axis.stride) for tap in range(axis.kernel)]
    reach_back, reach_ahead = max(moves[-1][0], 0), -moves[0][0]
    surplus = window.output_size(axis, 0)  # The output has n * stride + surplus positions.
    pad_end = max(-(-surplus // axis.stride) + reach_ahead, 0)
    return Polyphase(
        kernel=reach_back + reach_ahead + 1,
        pads=Window(reach_back, pad_end),
        slots=tuple((phase, reach_back - shift) for shift, phase in moves),
        rest=Window(0, (pad_end - reach_ahead) * axis.stride - surplus),
    )
