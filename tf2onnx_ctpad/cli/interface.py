"""What a user must know to feed a model, in words."""

from __future__ import annotations

from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.size_multiples import size_multiples
from tf2onnx_ctpad.ir.state import state_of
from tf2onnx_ctpad.ir.stream_record import read_stream
from tf2onnx_ctpad.receptive_field.field import receptive_field

COLUMNS = ("", "name", "type", "shape")


def interface_rows(model: ModelProto, shows_state: bool) -> list[list[str]]:
    """Return a row for each input and output. A streaming model can have dozens for its state, which one can sum up."""
    state = {} if shows_state else state_of(model)
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored or model.ir_version >= 4]
    rows = [_row("optional" if value.name in stored else "input", value) for value in inputs if value.name not in state]
    rows += [_row("output", value) for value in model.graph.output if value.name not in state.values()]
    return [*rows, ["state", f"{len(state)} input(s) state.NAME, and their state.NAME.next", "", ""]] if state else rows


def _row(side: str, value: ValueInfoProto) -> list[str]:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return [side, value.name, "not a tensor", ""]
    is_text = tensor.elem_type == TensorProto.STRING
    dtype = "string" if is_text else helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    sizes = [str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim]
    return [side, value.name, dtype, f"[{', '.join(sizes)}]" if tensor.HasField("shape") else "any"]


def sizes_sentence(model: ModelProto) -> str | None:
    """Say which sizes the model takes, unless they are fixed."""
    found = size_multiples(graph_of(model))
    if found is None:
        return None
    needed = _multiples_text(found.to_run)
    if found.unproved_node:
        start = f"Start from {needed}, but it" if needed else "It"
        return f"{start} may take only certain sizes: they could not be followed through {found.unproved_node!r}."
    sentence = f"It needs {needed}." if needed else "It needs no size multiple."
    if found.to_keep_the_size != found.to_run:
        sentence += f" Its output has the input's size with {_multiples_text(found.to_keep_the_size)}."
    return sentence


def _multiples_text(multiples: dict[str, int]) -> str:
    roles: dict[int, list[str]] = {}
    for role, multiple in multiples.items():
        if multiple > 1:
            roles.setdefault(multiple, []).append(role)
    return ", and ".join(f"a multiple of {multiple} for the {_listed(own)}" for multiple, own in roles.items())


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def stream_sentences(model: ModelProto) -> list[str]:
    if not (record := read_stream(model)):
        return []
    lines = [f"It streams {record.steps} step(s) in each call. Serve it with Runner, or as docs/serving.md shows."]
    for own in record.outputs:
        steps = own.delay * record.steps / own.steps
        lines.append(
            f"{own.name!r} comes {own.steps} at a time, with a delay of {own.delay}, which is {steps:.4g} step(s)."
        )
    if record.multiple > 1:
        length = f"a multiple of {record.multiple}{f' plus {record.remainder}' * bool(record.remainder)}"
        lines.append(
            f"It equals the offline model on a recording that zeros have brought to {length}. "
            "At other lengths the offline model fails, or pads in a way that no stream can know in advance."
        )
    return lines


def tiles_sentences(model: ModelProto) -> list[str]:
    """Say how the model can be run in tiles. Axes that are alike share a sentence."""
    axes: dict[str, list[str]] = {}
    for item in [] if state_of(model) else receptive_field(graph_of(model)):
        if item.obstacle:
            text = (
                f"cannot be cut into exact tiles: the {item.obstacle.op} {item.obstacle.node!r} {item.obstacle.reason}"
            )
        else:
            assert item.halo and item.scales is not None
            halo = f"{item.halo[0]}" if item.halo[0] == item.halo[1] else "{} before and {} behind".format(*item.halo)
            scales = ", ".join(f"{name} x {scale:g}" for name, scale in item.scales.items())
            text = f"can be cut into exact tiles: grid {item.grid}, halo {halo}, scale {scales or 'none'}"
        axes.setdefault(text, []).append(item.axis)
    return [f"Its {_listed(roles)} {text}." for text, roles in axes.items()]
