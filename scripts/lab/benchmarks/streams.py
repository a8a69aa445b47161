"""HiFi-GAN as a stream, against its offline form, running the context again, and tract's pulsing."""

from __future__ import annotations

import argparse
import importlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto

from lab.cases.layer_space import Array
from lab.tables import print_table
from tf2onnx_ctpad import Runner, audit, convert, fix
from tf2onnx_ctpad.errors import summary
from tf2onnx_ctpad.runtime.timing import interleaved

_STEPS, _FRAMES, _HOP = 8, 864, 256  # That is ten seconds.
_EDGE = 24 * _HOP  # These many samples are more than any delay.
_STARTS = range(0, _FRAMES, _STEPS)


def with_tract(model: ModelProto, mel: Array, expected: Array) -> Callable[[], Array]:
    """tract computes on one thread. The delay that it states does not align its output, so we search for one."""
    tract = importlib.import_module("tract")
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "offline.onnx"))
        loaded = tract.onnx().load(str(path))
    loaded.set_input_fact(0, "1,80,S,f32")
    loaded.set_output_fact(0, None)
    typed = loaded.into_model()
    typed.transform(tract.Pulse(str(_STEPS), symbol="S"))
    runnable = typed.into_runnable()
    padded = np.pad(mel, [(0, 0), (0, 0), (0, _EDGE // _HOP)])

    def run() -> Array:
        state = runnable.spawn_state()
        chunks = np.split(padded, padded.shape[2] // _STEPS, 2)
        return np.concatenate([state.run([np.ascontiguousarray(chunk)])[0].to_numpy() for chunk in chunks], 2)

    delay = np.correlate(run()[0, 0, _EDGE : 6 * _EDGE], expected[0, 0, _EDGE : 5 * _EDGE]).argmax()
    return lambda: run()[..., delay : delay + _FRAMES * _HOP]


def _snr(actual: Array, expected: Array, part: slice) -> str:
    noise = np.square(actual - expected)[..., part].sum()
    return f"{10 * np.log10(np.square(expected[..., part]).sum() / noise):.0f} dB" if noise else "equal"


def ways(model: ModelProto, mel: Array, threads: int) -> dict[str, Callable[[], Array]]:
    offline, stream = (Runner(own, "cpu", threads=threads) for own in (model, fix(model, stream=_STEPS)))
    (name,), (context, _) = offline.run(mel), audit(model).receptive_field[0].halo or (0, 0)

    def streamed() -> Array:
        pieces = [stream.run(mel[..., start : start + _STEPS]) for start in _STARTS]
        return np.concatenate([piece[name] for piece in (*pieces, stream.flush())], 2)

    def with_context(start: int) -> Array:
        first = max(start - context, 0)
        return offline.run(mel[..., first : start + _STEPS + context])[name][..., (start - first) * _HOP :][
            ..., : _STEPS * _HOP
        ]

    return {
        "offline": lambda: offline.run(mel)[name],
        f"`--stream {_STEPS}`": streamed,
        f"running {context} frames of context again": lambda: np.concatenate(list(map(with_context, _STARTS)), 2),
    }


def run(args: argparse.Namespace) -> None:
    if not os.environ.get("CTPAD_MODELS"):
        print("HiFi-GAN was not timed, since CTPAD_MODELS is not set.\n")
        return
    model = convert.from_tflite(Path(os.environ["CTPAD_MODELS"], "hifigan/hifigan_float16.tflite"), target="cpu")[0]
    mel = np.random.default_rng(0).normal(-4, 2, [1, 80, _FRAMES]).astype(np.float32)
    single, double = ways(model, mel, 1), ways(model, mel, 2)
    expected = single["offline"]()
    try:
        single["tract"] = with_tract(model, mel, expected)
    except Exception as error:
        print(f"tract was left out: {summary(error)}\n")
    times, rows = [interleaved(own, 5, warm_up=1) for own in (single, double)], []
    for label in list(single)[1:]:
        ratios = [f"{own[label].median / own['offline'].median:.2f}" if label in own else "-" for own in times]
        actual = single[label]()
        rows.append([label, *ratios, *(_snr(actual, expected, part) for part in (slice(None), slice(_EDGE, -_EDGE)))])
    print_table(["HiFi-GAN", "time to offline, 1 thread", "2 threads", "SNR", "SNR without its ends"], rows)
