"""Every layer and activation of the installed Keras, behind a transposed convolution."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from tf2onnx_ctpad.cli.demo_networks import seeded

L = keras.layers
CHANNELS = 4
# These take no float tensor, or are not layers that a model can hold by themselves.
_LEFT_OUT = re.compile(
    r"TFSM|Flax|Jax|Torch|InputLayer|^Layer$|^Wrapper|Cell|String|Text|Hash|IntegerLookup|MaxNumBoundingBoxes"
)
_ARGUMENTS: dict[str, Any] = {
    **{"filters": 4, "kernel_size": 3, "units": 3, "pool_size": 2, "output_size": 2, "num_heads": 2, "key_dim": 2},
    **{"head_dim": 2, "num_query_heads": 2, "num_key_value_heads": 1, "rate": 0.3, "stddev": 0.1, "factor": 0.2},
    **{"height": 5, "width": 7, "height_factor": 0.2, "width_factor": 0.2, "scale": 0.5, "n": 2, "axes": -1},
    **{"value_range": (0, 1), "activation": "tanh", "input_dim": 3, "output_dim": 2, "num_bins": 4},
}
_SEQUENCES = r"1D|Attention|^(GRU|LSTM|RNN|SimpleRNN|Bidirectional|Dot|Masking|STFT)"
_TWO_INPUTS = r"Attention|^(Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract)$"


def _as_indices(x: Any) -> Any:
    return keras.ops.cast(x > 0.05, "int32")


# How to apply the layers that their signatures do not say enough about.
_SPECIAL: dict[str, Callable[[Any], Any]] = {
    "Bidirectional": lambda x: L.Bidirectional(L.LSTM(3, return_sequences=True))(x),
    "CategoryEncoding": lambda x: L.CategoryEncoding(2, "one_hot")(_as_indices(x)),
    "Cropping2D": lambda x: L.Cropping2D(1)(x),
    "Discretization": lambda x: L.Discretization([-0.3, 0.4])(x),
    "EinsumDense": lambda x: L.EinsumDense("abcd,de->abce", (None, None, 3), bias_axes="e")(x),
    "Embedding": lambda x: L.Embedding(2, 3)(_as_indices(x)),
    "Equalization": lambda x: L.Lambda(L.Equalization((-1, 1)), x.shape[1:])(x),  # it has no symbolic call
    "GroupNormalization": lambda x: L.GroupNormalization(2)(x),
    "Lambda": lambda x: L.Lambda(lambda value: value * 2)(x),
    "MelSpectrogram": lambda x: L.MelSpectrogram(8, 2, num_mel_bins=3)(L.Flatten()(x)),
    "Normalization": lambda x: L.Normalization(mean=0.1, variance=2)(x),
    "Permute": lambda x: L.Permute((2, 3, 1))(x),
    "Pipeline": lambda x: L.Pipeline([L.Rescaling(2), L.ReLU()])(x),
    "PReLU": lambda x: L.PReLU(shared_axes=[1, 2])(x),
    "RandomPosterization": lambda x: L.RandomPosterization(4)(x),
    "RandomShear": lambda x: L.RandomShear(0.2)(x),
    "RepeatVector": lambda x: L.RepeatVector(2)(L.GlobalMaxPooling2D()(x)),
    "Reshape": lambda x: L.Reshape((-1, 2))(x),
    "ReversibleEmbedding": lambda x: L.ReversibleEmbedding(2, 3)(_as_indices(x)),
    "RNN": lambda x: L.RNN(L.GRUCell(3))(x),
    "SpectralNormalization": lambda x: L.SpectralNormalization(L.Conv2D(3, 3))(x),
    "STFTSpectrogram": lambda x: L.STFTSpectrogram("magnitude", 4, 2)(x),
    "TimeDistributed": lambda x: L.TimeDistributed(L.Conv1D(3, 3))(x),
}


def names() -> list[str]:
    classes = {item.__name__ for item in vars(L).values() if inspect.isclass(item) and issubclass(item, L.Layer)}
    layers = [name for name in classes if hasattr(L, name) and not _LEFT_OUT.search(name)]
    functions = {item.__name__ for item in vars(keras.activations).values() if inspect.isfunction(item)}
    return [*sorted(layers), *sorted(functions - {"get", "serialize", "deserialize"})]


def is_refused(name: str, is_fixed: bool) -> bool:
    """Return whether the manual lists this layer among those that are refused."""
    manual = (Path(__file__).parents[3] / "docs" / "conversion.md").read_text(encoding="utf-8")
    refusals = manual.partition("## Keras layers that are refused")[2].partition("\n## ")[0].splitlines()
    rows = [row for row in refusals if f"`{name.rstrip('123D')}`" in row]
    return any(row.startswith("| Always") or not is_fixed for row in rows)


def _rank(name: str) -> int:
    rank = 1 if re.search(_SEQUENCES, name) else 3 if "3D" in name else 2
    return rank + 1 if name in ("ConvLSTM1D", "ConvLSTM2D") else rank


def _apply(name: str, x: Any) -> Any:
    if name in _SPECIAL:
        return _SPECIAL[name](x)
    if name.islower():
        function = getattr(keras.activations, name)
        return function(x, 0.2, 1.0) if name == "threshold" else L.Activation(function)(x)
    if name == "ConvLSTM3D":
        x = keras.ops.stack([x, -x], 1)
    parameters = inspect.signature(getattr(L, name)).parameters.values()
    needed = [
        item.name for item in parameters if item.default is item.empty and item.kind is item.POSITIONAL_OR_KEYWORD
    ]
    layer = getattr(L, name)(**{key: _ARGUMENTS[key] for key in needed})
    if not re.search(_TWO_INPUTS, name):
        return layer(x)
    return layer(x, x * x) if hasattr(layer, "num_heads") or "Query" in name else layer([x, x * x])


def build(name: str, is_fixed: bool) -> tuple[Any, list[int]]:
    """The model, and a shape to run it at. Some layers raise ValueError at dynamic sizes."""
    sizes = [4, 6, 4][: _rank(name)]
    image = keras.Input([*(sizes if is_fixed else [None] * len(sizes)), 2], 2 if is_fixed else None, name="x")
    is_picture = "preprocessing.image" in getattr(getattr(L, name, None), "__module__", "")
    up = getattr(L, f"Conv{len(sizes)}DTranspose")(3 if is_picture else CHANNELS, 3, 2, "same")
    return seeded(keras.Model(image, _apply(name, up(image)))), [2, *sizes, 2]
