"""Seven everyday decoders. Each is written once, against the `Blocks` that Keras 3, Keras 2 and ONNX all provide."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Blocks(Protocol):
    def conv(self, x: Any, channels: int, size: int, stride: int = 1, dilation: int = 1, reflect: bool = False) -> Any:
        """With SAME padding, of zeros or by reflection."""

    def up(self, x: Any, channels: int, size: int, stride: int) -> Any: ...
    def depthwise(self, x: Any, size: int) -> Any: ...
    def mlp(self, x: Any) -> Any:
        """Layer normalisation, Dense to four times the channels, approximate gelu, and Dense back."""

    def instance_norm(self, x: Any) -> Any: ...
    def double(self, x: Any, interpolation: str) -> Any: ...
    def halve(self, x: Any) -> Any: ...
    def relu(self, x: Any, slope: float = 0) -> Any: ...
    def add(self, x: Any, y: Any) -> Any: ...
    def concat(self, parts: list[Any]) -> Any: ...


def cyclegan(blocks: Blocks, x: Any) -> Any:
    def normalised(value: Any) -> Any:
        return blocks.relu(blocks.instance_norm(value))

    x = normalised(blocks.conv(x, 16, 7, reflect=True))
    x = normalised(blocks.conv(x, 32, 3, stride=2))
    x = normalised(blocks.conv(x, 64, 3, stride=2))
    for _ in range(3):
        inner = normalised(blocks.conv(x, 64, 3, reflect=True))
        x = blocks.add(x, blocks.instance_norm(blocks.conv(inner, 64, 3, reflect=True)))
    x = normalised(blocks.up(x, 32, 3, 2))
    x = normalised(blocks.up(x, 16, 3, 2))
    return blocks.conv(x, 3, 7, reflect=True)


def vocoder(blocks: Blocks, x: Any) -> Any:
    x = blocks.conv(x, 128, 7)
    for channels, stride in zip((64, 32, 16), (8, 5, 5), strict=True):
        x = blocks.up(blocks.relu(x, 0.2), channels, 2 * stride, stride)
        for power in range(3):
            inner = blocks.conv(blocks.relu(x, 0.2), channels, 3, dilation=3**power)
            x = blocks.add(x, blocks.conv(blocks.relu(inner, 0.2), channels, 1))
    return blocks.conv(blocks.relu(x, 0.2), 1, 7)


def upsampling_unet(blocks: Blocks, x: Any) -> Any:
    def level(value: Any, channels: int) -> Any:
        skip = blocks.relu(blocks.conv(value, channels, 3))
        below = blocks.halve(skip) if channels == 64 else level(blocks.halve(skip), channels * 2)
        return blocks.relu(blocks.conv(blocks.concat([blocks.double(below, "nearest"), skip]), channels, 3))

    return blocks.up(level(blocks.relu(blocks.conv(x, 16, 3, stride=2)), 16), 2, 3, 2)


def upsampling_unet_3d(blocks: Blocks, x: Any) -> Any:
    def level(value: Any, channels: int) -> Any:
        here = blocks.relu(blocks.conv(value, channels, 3))
        if channels == 64:
            return here
        below = blocks.double(level(blocks.halve(here), channels * 2), "nearest")
        return blocks.relu(blocks.conv(blocks.concat([below, here]), channels, 3))

    return blocks.conv(level(x, 16), 1, 1)


def atrous_head(blocks: Blocks, x: Any) -> Any:
    for channels in (16, 32):
        x = blocks.relu(blocks.conv(x, channels, 3, stride=2))
    pyramid = [blocks.relu(blocks.conv(x, 32, 3, dilation=rate)) for rate in (2, 6, 12)]
    x = blocks.relu(blocks.conv(blocks.concat(pyramid), 32, 1))
    x = blocks.relu(blocks.conv(blocks.double(x, "bilinear"), 16, 3))
    return blocks.up(x, 2, 3, 2)


def convnext_decoder(blocks: Blocks, x: Any) -> Any:
    def residual(value: Any) -> Any:
        return blocks.add(value, blocks.mlp(blocks.depthwise(value, 7)))

    for channels in (64, 32):
        x = residual(residual(blocks.up(x, channels, 3, 2)))
    return blocks.conv(x, 3, 1)


def instance_unet_3d(blocks: Blocks, x: Any) -> Any:
    def stage(value: Any, channels: int) -> Any:
        return blocks.relu(blocks.instance_norm(blocks.conv(value, channels, 3)), 0.2)

    fine = stage(x, 8)
    coarse = stage(blocks.halve(fine), 16)
    x = stage(blocks.concat([blocks.up(blocks.halve(coarse), 16, 3, 2), coarse]), 16)
    x = stage(blocks.concat([blocks.up(x, 8, 3, 2), fine]), 8)
    return blocks.conv(x, 2, 1)


# With the shape to time each at. The models themselves take any size.
DECODERS: dict[str, tuple[Callable[[Blocks, Any], Any], tuple[int, ...]]] = {
    "cyclegan": (cyclegan, (1, 128, 128, 3)),
    "vocoder": (vocoder, (1, 100, 80)),
    "upsampling_unet": (upsampling_unet, (1, 256, 256, 3)),
    "atrous_head": (atrous_head, (1, 256, 256, 3)),
    "convnext_decoder": (convnext_decoder, (1, 32, 32, 128)),
    "instance_unet_3d": (instance_unet_3d, (1, 32, 32, 32, 1)),
    "upsampling_unet_3d": (upsampling_unet_3d, (1, 16, 32, 32, 1)),
}
