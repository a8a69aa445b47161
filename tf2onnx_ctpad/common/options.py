"""The options that a model is served with: those of the CUDA provider, and a session's configuration entries."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tf2onnx_ctpad.errors import CtpadError

Options = Mapping[str, str]
GivenOptions = Mapping[str, str | int | float | bool] | None

TF32 = "use_tf32"
CHANNELS_LAST = "prefer_nhwc"
FUSED_BIAS = "fuse_conv_bias"
CUDA_GRAPH = "enable_cuda_graph"
# These keep int8 weights from saturating on x86 without VNNI, beside int8 and beside uint8 activations. Together they
# would multiply int8 by uint8 weights, for which there is no kernel.
KEEP_INT8 = "session.qdqisint8allowed"
UNSIGNED_WEIGHTS = "session.x64quantprecision"
# The CUDA provider computes a quantized model in float. Without this entry it dequantizes some weights on the CPU.
FOLD_QUANTIZED_WEIGHTS = "session.disable_quant_qdq"
SPOILS_LATER_RUNS = (
    f"with {FUSED_BIAS}=1 and without {CHANNELS_LAST}=1, onnxruntime 1.23 and 1.26 are wrong from the second run on"
)


class RefusedOption(CtpadError):
    """The provider does not know an option, or cannot read its value."""


def refused_option(error: str) -> RefusedOption | None:
    if found := re.search(r'(Unknown|Failed to parse) provider option:? "([^"]*)"', error):
        problem = "has no option" if found[1] == "Unknown" else "cannot take the value given for"
        return RefusedOption(f"the CUDA provider of this onnxruntime {problem} {found[2]!r}")
    return None


def as_options(given: GivenOptions) -> dict[str, str]:
    """Spell each value as onnxruntime reads it. A session entry takes "true" for off without complaint."""
    if not isinstance(given or {}, Mapping):
        raise CtpadError(f"options must map names to values, as {{{CHANNELS_LAST!r}: 1}} does, not be {given!r}")
    booleans = {"true": "1", "false": "0"}
    return {str(name): booleans.get(str(value).lower(), str(value)) for name, value in (given or {}).items()}


def session_entries(options: Options) -> dict[str, str]:
    return {name: value for name, value in options.items() if "." in name}


def provider_options(options: Options) -> dict[str, str]:
    return {name: value for name, value in options.items() if "." not in name}


def is_on(options: Options, name: str) -> bool:
    return options.get(name) == "1"


def spoils_later_runs(options: Options) -> bool:
    """Up to onnxruntime 1.26, a Conv then adds its output buffer, which is zeroed only in the run that makes a plan."""
    return is_on(options, FUSED_BIAS) and not is_on(options, CHANNELS_LAST)


def without(options: Options, name: str) -> dict[str, str]:
    return {other: value for other, value in options.items() if other != name}


def describe(options: Options) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())
