"""Published architectures, built small and with seeded weights by their own packages.

`scripts/benchmark` installs those packages into a folder of their own, since keras-hub needs an older Keras than ours.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    keras: int
    shape: tuple[int | None, ...]  # This is the input's, without the batch. It is run with 64 for a dynamic size.
    build: Callable[[tuple[int | None, ...]], Any]


def _hub() -> Any:
    return importlib.import_module("keras_hub").models


def _keras() -> Any:
    return importlib.import_module("tensorflow").keras


def _unets() -> Any:
    return importlib.import_module("keras_unet_collection.models")


def _applied(shape: tuple[int | None, ...], function: Callable[[Any], Any]) -> Any:
    x = _keras().Input(shape)
    return _keras().Model(x, function(x))


def _segformer(shape: tuple[int | None, ...]) -> Any:
    sizes = {"hidden_dims": [16, 32, 48], "layerwise_num_heads": [1, 2, 4], "layerwise_sr_ratios": [4, 2, 1]}
    patches = {"layerwise_patch_sizes": [7, 3, 3], "layerwise_strides": [4, 2, 2]}
    encoder = _hub().MiTBackbone([2, 1, 1], 3, **sizes, **patches, max_drop_path_rate=0, image_shape=shape)
    return _hub().SegFormerBackbone(encoder, projection_filters=32)


def _whisper(shape: tuple[int | None, ...]) -> Any:
    ops = _keras().ops
    model = _hub().WhisperBackbone(20, num_layers=2, num_heads=4, hidden_dim=32, intermediate_dim=64, num_mels=shape[1])

    def transcribe(mel: Any) -> Any:
        tokens = ops.cast(mel[:, :6, 0] > 0, "int32")
        inputs = {"encoder_features": mel, "decoder_token_ids": tokens, "decoder_padding_mask": 1 - tokens * 0}
        return model(inputs)["decoder_sequence_output"]

    return _applied(shape, transcribe)


def _rnnoise(shape: tuple[int | None, ...]) -> Any:
    """The wiring is that of Valin's RNNoise (2018), with the activations that cuDNN has."""
    layers = _keras().layers

    def gains(features: Any) -> Any:
        dense = layers.Dense(24, "tanh")(features)
        voice = layers.GRU(24, return_sequences=True)(dense)
        noise = layers.GRU(48, return_sequences=True)(layers.Concatenate()([dense, voice, features]))
        joined = layers.Concatenate()([voice, noise, features])
        return layers.Dense(22, "sigmoid")(layers.GRU(96, return_sequences=True)(joined))

    return _applied(shape, gains)


ANY, FIXED = (None, None, 3), (64, 64, 3)
_SMALL = {"stack_num_down": 1, "stack_num_up": 1}
ARCHITECTURES = {
    "SegFormer (keras-hub)": Architecture(3, FIXED, _segformer),
    "Segment Anything's encoder (keras-hub)": Architecture(
        3, FIXED, lambda shape: _hub().ViTDetBackbone(32, 3, 64, 4, [2], shape, 8, 16, window_size=4)
    ),
    "Whisper (keras-hub)": Architecture(3, (None, 16), _whisper),
    "MobileNetV3 (Keras)": Architecture(
        3, ANY, lambda shape: _keras().applications.MobileNetV3Small(shape, 0.5, include_top=False, weights=None)
    ),
    "TCN (keras-tcn)": Architecture(
        3,
        (None, 8),
        lambda shape: _applied(
            shape, importlib.import_module("tcn").TCN(16, dilations=(1, 2, 4), return_sequences=True)
        ),
    ),
    "RNNoise": Architecture(3, (None, 42), _rnnoise),
    "U-Net++ (keras-unet-collection)": Architecture(
        2, ANY, lambda shape: _unets().unet_plus_2d(shape, [8, 16, 16], 2, **_SMALL, unpool=False)
    ),
    "R2U-Net (keras-unet-collection)": Architecture(
        2, ANY, lambda shape: _unets().r2_unet_2d(shape, [8, 16], 2, **_SMALL, batch_norm=True)
    ),
    "V-Net (keras-unet-collection)": Architecture(
        2, FIXED, lambda shape: _unets().vnet_2d(shape, [8, 16, 16], 2, activation="PReLU", pool=False, unpool=False)
    ),
    "TransUNet (keras-unet-collection)": Architecture(
        2,
        FIXED,
        lambda shape: _unets().transunet_2d(
            shape, [8, 16, 16], 2, embed_dim=32, num_mlp=64, num_heads=4, num_transformer=3
        ),
    ),
    "Swin-Unet (keras-unet-collection)": Architecture(
        2, FIXED, lambda shape: _unets().swin_unet_2d(shape, 16, 2, 2, 2, 2, (4, 4), [2, 4], [4, 4], 32)
    ),
}
