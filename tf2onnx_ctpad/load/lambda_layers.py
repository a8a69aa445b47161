"""The Python code that a Keras file stores for its Lambda layers, and the user's functions that take its place."""

from __future__ import annotations

import base64
import dis
import keyword
import marshal
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tf2onnx_ctpad.errors import CtpadError, warn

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


def function_name(layer: str) -> str:
    """Keras calls its first Lambda `lambda`, which no function can be called."""
    name = re.sub(r"\W|^(?=\d)", "_", layer)
    return f"{name}_" if keyword.iskeyword(name) else name


def replace_code(config: Any, names: Mapping[str, Any], is_trusted: bool) -> None:
    """Point each Lambda at the user's function of its name, in place."""
    for kind, settings in layers_with_code(config):
        layer, codes = str(settings.get("name")), _codes(settings)
        name = next((name for name in (layer, function_name(layer)) if callable(names.get(name))), None)
        if kind != "Lambda" or name is None:
            continue
        if is_trusted and _is_for_this_python(codes.get("function", b"")):
            if name.encode() in codes["function"]:  # The stored code calls that function, perhaps with arguments.
                continue
            warn(f"your function {name} takes the place of the code in the Lambda layer {layer!r}")
        if "function_type" in settings:
            settings |= {"function": name, "function_type": "function", "module": None}
        else:
            settings["function"] = {"class_name": "function", "config": name, "module": None, "registered_name": name}
        if "output_shape" in codes:  # Keras then finds the shape by calling the function.
            settings |= {"output_shape": None, **({"output_shape_type": "raw"} if "function_type" in settings else {})}


def refuse_code(path: Path, config: Any, is_trusted: bool) -> None:
    """Keras 2 has no safe mode for .h5, so we look for stored code ourselves."""
    layers = [settings for _, settings in layers_with_code(config)]
    foreign = [own for own in layers if not all(map(_is_for_this_python, _codes(own).values()))]
    if not foreign and (is_trusted or not layers):
        return
    names = [str(own.get("name")) for own in (foreign if is_trusted else layers)]
    examples = ", ".join(f"`def {function_name(name)}(x): return ...`" for name in names)
    start = f"{path} has a Lambda layer ({', '.join(map(repr, names))}), whose Python code"
    advice = f"a function of the same name in a Python file, as in {examples}, and add --import FILE"
    if foreign:
        raise CtpadError(f"{start} was saved by another version of Python and cannot run here. Write it as {advice}")
    raise CtpadError(
        f"{start} would run when it is loaded. If you trust the file, add --trust-model. Or replace it by {advice}"
    )
