"""The passes behind `convert` and `fix`, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx import ModelProto

from tf2onnx_ctpad.conv_transpose import kernel_op
from tf2onnx_ctpad.conv_transpose.dialect import open_editor
from tf2onnx_ctpad.conv_transpose.layer import validate
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.graph.scope import ReadExternal, Scope
from tf2onnx_ctpad.passes import dense_layout, fold, layers, layout
from tf2onnx_ctpad.passes.job import Goal, Job, RewriteOptions


@dataclass(frozen=True)
class Pass:
    run: Callable[[Scope, Job], None]  # it queues edits on the main graph's scope, or on those inside it
    goals: Goal


ALWAYS = Goal.FIX | Goal.FIX_AND_FOLD | Goal.CONVERT

PASSES = [
    Pass(layout.cancel_transposes, Goal.CONVERT),
    Pass(dense_layout.absorb_transposes, Goal.CONVERT),
    Pass(fold.fold_into_forward_convolutions, Goal.CONVERT),
    Pass(fold.fold_into_layers, Goal.CONVERT | Goal.FIX_AND_FOLD),
    Pass(layers.resolve_run_time_windows, ALWAYS),
    Pass(layers.choose_matmul_for_float64, Goal.CONVERT),
    Pass(layers.apply_strategy, ALWAYS),
]


def run_passes(
    model: ModelProto, options: RewriteOptions, read_external: ReadExternal | None = None
) -> list[LayerOutcome]:
    """Rewrite `model` in place."""
    validate(model)
    editor = open_editor(model, read_external)
    job = Job(options)
    for step in PASSES:
        if options.goal in step.goals:
            step.run(editor.root, job)
            editor.commit()
    kernel_op.update_imports(model)
    return job.outcomes
