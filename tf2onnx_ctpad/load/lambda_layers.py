"""The Python code that a Keras file stores for its Lambda layers, and the user's functions that take its place."""

from __future__ import annotations

import base64
import dis
import inspect
import keyword
import marshal
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.errors import CtpadError, require, warn
from tf2onnx_ctpad.load.model_folders import BUILDER

Settings = dict[str, Any]  # One layer's "config".


def layers_with_code(config: Any) -> Iterator[tuple[str, Settings]]:
    """Yield the class and settings of each. Keras 3 stores any layer's argument as code, if that is a lambda."""
    if isinstance(config, dict) and isinstance(settings := config.get("config"), dict):
        is_nested = config.get("class_name") == "Lambda" and "__lambda__" in str(settings)
        if _codes(settings) or is_nested:
            yield str(config.get("class_name")), settings
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from layers_with_code(child)


def _codes(settings: Settings) -> dict[str, bytes]:
    """Return the marshalled code of each setting that has any. It is empty where it cannot be decoded."""
    found = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value.get("class_name") == "__lambda__":
            value = value.get("config")
            value = value.get("code", value.get("value")) if isinstance(value, dict) else None
        elif key.endswith("_type") and value == "lambda":
            value = settings.get(key := key.removesuffix("_type"))
        else:
            continue
        value = value.get("items") if isinstance(value, dict) else value  # Keras 2 marks a tuple in this way.
        try:
            found[key] = base64.b64decode(str(value[0] if isinstance(value, list) else value))
        except (ValueError, IndexError):
            found[key] = b""
    return found


def _is_for_this_python(code: bytes) -> bool:
    """Judge by the header and the instructions. Another version's code may load, and then crash or compute nonsense."""
    sample = (lambda x: x).__code__
    start = marshal.dumps(sample).index(sample.co_code)
    if len(code) <= start or code[start - 5] & 0x7F != ord("s"):
        return False
    length = int.from_bytes(code[start - 4 : start], "little")
    names = {dis.opname[number] for number in code[start : start + length : 2]}
    needed = {"RESUME", *["PRECALL"] * ("CALL" in names)} & dis.opmap.keys()
    return names <= dis.opmap.keys() and names >= needed


def _spelled(name: str) -> bytes:
    """Return a pattern for the name as a whole string in marshalled code, which is the same in every Python 3."""
    return b"[zZ\xda\xfa]" + re.escape(bytes([len(name) % 256]) + name.encode())


def _starts_with(code: bytes, name: str) -> bool:
    """Return whether the name opens a tuple, as the first global that the code uses does."""
    return bool(re.search(b"(?s)[)\xa9]." + _spelled(name), code))


def _as_identifier(layer: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", layer)


def function_name(settings: Settings) -> str:
    """Keras calls its first Lambda `lambda`, which no function can be called. Nor can one that its code calls."""
    name = _as_identifier(str(settings.get("name")))
    return f"{name}_" if keyword.iskeyword(name) or _starts_with(_codes(settings).get("function", b""), name) else name


def _arguments(settings: Settings) -> list[str]:
    return list(settings.get("arguments") or ())


def _is_a_helper(name: str, function: Any, settings: Settings, is_runnable: bool) -> bool:
    """Return whether the stored code may call this function, and do more than that or give it other arguments."""
    code = _codes(settings).get("function", b"")
    if not re.search(_spelled(name), code):
        return False
    parameters = list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else []
    tf = require("tensorflow")
    may_be_tensorflows = any(hasattr(module, name) for module in (tf, tf.image, tf.math, tf.nn, tf.signal))
    is_harmless = may_be_tensorflows and set(parameters) <= set(_arguments(settings))
    return is_runnable or _starts_with(code, name) or (b"<lambda>" in code and not is_harmless)


def replace_code(config: Any, names: Mapping[str, Any], is_trusted: bool) -> None:
    """Point each Lambda at the user's function of its name, in place."""
    replaced: dict[str, bytes] = {}
    for kind, settings in layers_with_code(config):
        layer, codes = str(settings.get("name")), _codes(settings)
        code, plain = codes.get("function", b""), _as_identifier(layer)
        is_runnable = is_trusted and _is_for_this_python(code)
        offered = [name for name in (f"{plain}_", plain, layer) if callable(names.get(name))]
        name = next((name for name in offered if not _is_a_helper(name, names[name], settings, is_runnable)), None)
        if kind != "Lambda" or name is None:
            continue
        if name not in replaced:
            warn(f"your function {name} takes the place of the code in the Lambda layer {layer!r}")
        if replaced.setdefault(name, code) != code:
            raise CtpadError(
                f"several Lambda layers are called {layer!r} and differ in their code, so one function cannot replace "
                f"them. Give the model's weights alone, and --import a `def {BUILDER}()` that returns the Keras model"
            )
        if "function_type" in settings:
            settings |= {"function": name, "function_type": "function", "module": None}
        else:
            settings["function"] = {"class_name": "function", "config": name, "module": None, "registered_name": name}
        if "output_shape" in codes:  # Keras then finds the shape by calling the function.
            settings |= {"output_shape": None, **({"output_shape_type": "raw"} if "function_type" in settings else {})}


def refuse_code(path: Path, config: Any, is_trusted: bool, taken: Collection[str] = ()) -> None:
    """Keras 2 has no safe mode for .h5, so we look for stored code ourselves. The user's code has the `taken` names."""
    layers = [settings for _, settings in layers_with_code(config)]
    foreign = [own for own in layers if not all(map(_is_for_this_python, _codes(own).values()))]
    if not foreign and (is_trusted or not layers):
        return
    by_name = {str(own.get("name")): own for own in (foreign if is_trusted else layers)}
    names = list(by_name)
    examples = ", ".join(
        f"`def {name}{'_' * (name in taken)}({', '.join(['x', *_arguments(own)])}): return ...`"
        for name, own in zip(map(function_name, by_name.values()), by_name.values(), strict=True)
    )
    start = f"{path} has a Lambda layer ({', '.join(map(repr, names))}), whose Python code"
    advice = f"a function that is named after it in a Python file, as in {examples}, and add --import FILE"
    if foreign:
        raise CtpadError(f"{start} was saved by another version of Python and cannot run here. Write it as {advice}")
    raise CtpadError(
        f"{start} would run when it is loaded. If you trust the file, add --trust-model. Or replace it by {advice}"
    )
