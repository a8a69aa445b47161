"""The passes, in order: canonicalize, optimise, and lower for the target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.rules import Rule, apply_rules
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.canonicalize import (
    algebra,
    constant_branches,
    constant_folding,
    explicit_pads,
    size_arithmetic,
    stored_shapes,
)
from tf2onnx_ctpad.passes.fuse import activations, cancelled_biases, pads, scales
from tf2onnx_ctpad.passes.job import Goal, Job, Lowering
from tf2onnx_ctpad.passes.layout import loop_layout, quantized, transposes
from tf2onnx_ctpad.passes.loops import invariants, recurrent_layers, recurrent_loops
from tf2onnx_ctpad.passes.lower import (
    atan,
    axis_names,
    centring,
    channels_last,
    dense_layout,
    device_placement,
    faults,
    long_signals,
    scatter,
    single_ops,
    strategies,
    upsampling,
)
from tf2onnx_ctpad.passes.lower.streaming.lowering import make_streaming
from tf2onnx_ctpad.targets import Feature

WHOLE_GRAPH = Goal.FIX_AND_FOLD | Goal.CONVERT
ALWAYS = Goal.FIX | WHOLE_GRAPH
_MOST_SWEEPS = 200  # The model is right after any edit, so stopping early could only leave it less lean.
_J = TypeVar("_J", bound=Job, contravariant=True)


@dataclass(frozen=True)
class Pass(Generic[_J]):
    sweep: Callable[[Scope, _J], None]  # It queues edits on the main graph's scope, or on those inside it.
    goals: Goal = WHOLE_GRAPH
    until_settled: bool = False  # It then runs again for as long as it edits.
    then: Pass[Job] | None = None  # This cleans up, if there was an edit.


def rules(*items: Rule) -> Callable[[Scope, Job], None]:
    return lambda root, job: apply_rules(root, items, job=job)


def first_of(*sweeps: Callable[[Scope, Job], None]) -> Callable[[Scope, Job], None]:
    """Run the first of `sweeps` that finds work. Each can make more work for the others."""

    def sweep(root: Scope, job: Job) -> None:
        for step in sweeps:
            if not root.has_edits:
                step(root, job)

    return sweep


def only_for(feature: Feature, sweep: Callable[[Scope, Lowering], None]) -> Callable[[Scope, Lowering], None]:
    return lambda root, job: sweep(root, job) if job.has(feature) else None


_FOLD_CONSTANTS = Pass(constant_folding.fold_constants)
_SIMPLIFY = Pass(
    first_of(
        constant_folding.fold_constants,
        constant_branches.inline_constant_branches,
        rules(constant_folding.split_constant, *algebra.RULES),
        size_arithmetic.simplify_size_arithmetic,
        invariants.simplify_loops,
        recurrent_loops.replace_recurrent_loops,
        recurrent_layers.simplify_recurrent_layers,
    ),
    until_settled=True,
)
_arrange_layout = first_of(
    loop_layout.put_channels_first_in_variables, transposes.cancel_transposes, loop_layout.move_transposes_out
)

CANONICALIZE: list[Pass[Job]] = [
    Pass(explicit_pads.spell_out_pads, ALWAYS, until_settled=True),
    _SIMPLIFY,
]
OPTIMISE: list[Pass[Job]] = [
    Pass(rules(activations.merge_activation)),
    Pass(_arrange_layout, until_settled=True),
    Pass(rules(quantized.transpose_before_dequantizing), until_settled=True),
    _SIMPLIFY,
    Pass(rules(pads.fuse_pad)),
    # In other producers' files, a runtime may know the scalar as part of attention.
    Pass(rules(scales.fold_scalar), Goal.CONVERT, then=_FOLD_CONSTANTS),
    Pass(scales.fold_scales),
    Pass(cancelled_biases.drop_cancelled_biases),
    _FOLD_CONSTANTS,
]
LOWER: list[Pass[Lowering]] = [
    Pass(rules(scatter.lower_scatter_of_rows), ALWAYS, then=_SIMPLIFY),
    Pass(only_for(Feature.CUDA, rules(atan.expand_atan)), Goal.CONVERT, then=_FOLD_CONSTANTS),
    Pass(dense_layout.absorb_transposes, then=replace(_FOLD_CONSTANTS, then=Pass(scales.fold_scales))),
    Pass(rules(strategies.drop_zero_bias_of_our_op), ALWAYS),
    Pass(centring.centre_normalisations, then=_FOLD_CONSTANTS),
    Pass(rules(upsampling.merge_upsampling)),
    Pass(make_streaming, then=_SIMPLIFY),
    Pass(strategies.fuse_biases),
    Pass(explicit_pads.resolve_run_time_windows, ALWAYS),
    Pass(stored_shapes.correct_stored_shapes, ALWAYS),
    Pass(strategies.apply_strategy, ALWAYS),
    Pass(strategies.apply_strategy_inside_extensions, ALWAYS),
    Pass(only_for(Feature.BIAS_APART, rules(strategies.split_off_bias)), ALWAYS),
    Pass(faults.repair_early, ALWAYS, until_settled=True),
    Pass(channels_last.write_channels_last),
    Pass(dense_layout.open_channels_last),
    Pass(rules(*single_ops.RULES), Goal.CONVERT),
    Pass(channels_last.reshape_grey_inputs, Goal.CONVERT),
    Pass(invariants.simplify_loops, until_settled=True),  # It hoists the weights that were made since.
    Pass(only_for(Feature.GPU, device_placement.keep_data_on_the_gpu)),
    Pass(axis_names.name_axes, Goal.CONVERT),
]
# Any other pass, and the float16 rewrite, would spoil these. So a file that has them is first put back by `REOPEN`.
FINISH: list[Pass[Lowering]] = [
    Pass(rules(long_signals.repeat_exactly), Goal.CONVERT),
    Pass(faults.repair_last, ALWAYS),
]
REOPEN: list[Pass[Job]] = [Pass(rules(*faults.UNDOINGS), ALWAYS)]


def run_stage(editor: ModelEditor, stage: Sequence[Pass[Any]], job: Job) -> bool:
    """Return whether any pass has edited the model."""
    was_edited = False
    for step in stage:
        sweeps = 0
        while job.goal in step.goals and sweeps < (_MOST_SWEEPS if step.until_settled else 1):
            step.sweep(editor.root, job)
            if not editor.commit():
                break
            sweeps += 1
        if sweeps and step.then:
            run_stage(editor, [step.then], job)
        was_edited |= bool(sweeps)
    return was_edited
