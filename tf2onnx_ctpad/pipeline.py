"""The passes behind `convert` and `fix`, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx import ModelProto, numpy_helper

from tf2onnx_ctpad.conv_transpose import kernel_op
from tf2onnx_ctpad.conv_transpose.layer import validate
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.ir.build import MakeTensor
from tf2onnx_ctpad.ir.editor import ModelEditor
from tf2onnx_ctpad.ir.nodes import standard_opset
from tf2onnx_ctpad.ir.scope import ReadExternal, Scope
from tf2onnx_ctpad.passes import (
    axis_names,
    broadcasts,
    dense_layers,
    layers,
    pads,
    quantized_layout,
    scale_shift,
    unit_transposes,
)
from tf2onnx_ctpad.passes.canonicalize import (
    algebra,
    constant_branches,
    constant_folding,
    size_arithmetic,
    stored_shapes,
)
from tf2onnx_ctpad.passes.fuse import activations, cancelled_biases
from tf2onnx_ctpad.passes.fuse import pairs as single_ops
from tf2onnx_ctpad.passes.fuse import scales as fold
from tf2onnx_ctpad.passes.job import Goal, Job, RewriteOptions
from tf2onnx_ctpad.passes.layout import loop_layout
from tf2onnx_ctpad.passes.layout import transposes as layout
from tf2onnx_ctpad.passes.loops import invariants as loops
from tf2onnx_ctpad.passes.loops import recurrent_layers, recurrent_loops
from tf2onnx_ctpad.passes.lower import (
    centring,
    channels_last,
    dense_layout,
    device_placement,
    faults,
    long_signals,
    upsampling,
)
from tf2onnx_ctpad.targets import Feature


@dataclass(frozen=True)
class Pass:
    run: Callable[[Scope, Job], None]  # It queues edits on the main graph's scope, or on those inside it.
    goals: Goal
    until_settled: bool = False  # It then runs again for as long as it edits.
    needs: Feature = Feature.NONE  # It runs only for the targets that have this.


def first_of(*passes: Callable[[Scope, Job], None]) -> Callable[[Scope, Job], None]:
    """Return a pass that runs the first of `passes` that finds work. Each can make more work for the others."""

    def run(root: Scope, job: Job) -> None:
        for step in passes:
            if not root.has_edits:
                step(root, job)

    return run


simplify = first_of(
    constant_folding.fold_constants,
    constant_folding.split_constants,
    constant_branches.inline_constant_branches,
    broadcasts.drop_needless_broadcasts,
    algebra.simplify_algebra,
    size_arithmetic.simplify_size_arithmetic,
    loops.simplify_loops,
    recurrent_loops.replace_recurrent_loops,
    recurrent_layers.simplify_recurrent_layers,
)
arrange_layout = first_of(
    loop_layout.put_channels_first_in_variables,
    layout.cancel_transposes,
    loop_layout.move_transposes_out,
)


def replace_faulty_nodes(root: Scope, job: Job) -> None:
    faults.repair(root, [fault for fault in faults.faults_under(job.options.target.features) if not fault.undo])


WHOLE_GRAPH = Goal.FIX_AND_FOLD | Goal.CONVERT
ALWAYS = Goal.FIX | WHOLE_GRAPH

PASSES = [
    Pass(layers.spell_out_pads, ALWAYS, until_settled=True),
    Pass(simplify, WHOLE_GRAPH, until_settled=True),
    Pass(activations.merge_activations, WHOLE_GRAPH),
    Pass(arrange_layout, WHOLE_GRAPH, until_settled=True),
    Pass(quantized_layout.transpose_before_dequantizing, WHOLE_GRAPH),
    Pass(simplify, WHOLE_GRAPH, until_settled=True),
    Pass(pads.fold_pads_into_convolutions, WHOLE_GRAPH),
    Pass(dense_layout.absorb_transposes, WHOLE_GRAPH),
    Pass(dense_layers.fold_scales, Goal.CONVERT),  # In other files, a runtime may know the scale as part of attention.
    Pass(constant_folding.fold_constants, Goal.CONVERT),
    Pass(fold.fold_into_dense_layers, WHOLE_GRAPH),
    Pass(fold.fold_into_forward_convolutions, WHOLE_GRAPH),
    Pass(layers.drop_zero_biases_of_our_op, ALWAYS),
    Pass(fold.fold_into_layers, WHOLE_GRAPH),
    Pass(scale_shift.merge_scales_and_shifts, WHOLE_GRAPH),
    Pass(cancelled_biases.drop_cancelled_biases, WHOLE_GRAPH),
    Pass(centring.centre_weights, WHOLE_GRAPH),
    Pass(centring.drop_centring, WHOLE_GRAPH, needs=Feature.GPU_ONLY),
    Pass(constant_folding.fold_constants, WHOLE_GRAPH),
    Pass(upsampling.merge_upsampling, WHOLE_GRAPH),
    Pass(layers.resolve_run_time_windows, ALWAYS),
    Pass(stored_shapes.correct_stored_shapes, ALWAYS),
    Pass(layers.choose_matmul_for_float64, Goal.CONVERT),
    Pass(layers.choose_subpixel_for_dilated_strides, ALWAYS, needs=Feature.TENSORRT),
    Pass(layers.apply_strategy, ALWAYS),
    Pass(layers.apply_strategy_inside_extensions, ALWAYS),
    Pass(layers.split_off_biases, ALWAYS, needs=Feature.BIAS_APART),
    Pass(replace_faulty_nodes, ALWAYS, until_settled=True),
    Pass(channels_last.write_channels_last, WHOLE_GRAPH, needs=Feature.CHANNELS_LAST),
    Pass(dense_layout.open_channels_last, WHOLE_GRAPH, needs=Feature.CHANNELS_LAST),
    Pass(single_ops.merge_pairs, Goal.CONVERT),
    Pass(unit_transposes.replace_by_views, Goal.CONVERT),
    Pass(loops.simplify_loops, WHOLE_GRAPH, until_settled=True),  # It moves out the weights that were made since.
    Pass(device_placement.keep_data_on_the_gpu, WHOLE_GRAPH, needs=Feature.GPU),
    Pass(axis_names.name_axes, Goal.CONVERT),
]
_MOST_ROUNDS = 10
_MOST_REPEATS = 200  # The model is right after any edit, so stopping early could only leave it less lean.
_OLDEST_OPSET = 7  # Before it, ops broadcast in another way.


def run_passes(
    model: ModelProto,
    options: RewriteOptions,
    read_external: ReadExternal | None = None,
    make_tensor: MakeTensor = numpy_helper.from_array,
) -> list[LayerOutcome]:
    """Rewrite `model` in place, and return what became of its transposed convolutions."""
    validate(model)
    editor = ModelEditor(model, read_external, make_tensor)
    faults.undo_repairs(editor.root)
    editor.commit()
    if standard_opset(model) < _OLDEST_OPSET and options.goal is Goal.FIX_AND_FOLD:
        options = replace(options, goal=Goal.FIX)
    outcomes, was_edited = _run_once(editor, options)
    # A later pass can make work for an earlier one, and a second `fix` must find none.
    for _ in range(_MOST_ROUNDS):
        if not was_edited or options.goal is not Goal.FIX_AND_FOLD:
            break
        # Each round needs a new index, since the one before may have added our op's function.
        editor = ModelEditor(model, read_external, make_tensor)
        later, was_edited = _run_once(editor, options)
        outcomes = _updated(outcomes, later)
    if not options.is_for_float16:  # That rewrite comes first, and then calls `lower`.
        lower(ModelEditor(model, read_external, make_tensor) if kernel_op.uses_kernel(model) else editor, options)
    return outcomes


def lower(editor: ModelEditor, options: RewriteOptions) -> None:
    """Make the rewrites that no pass may follow."""
    if options.goal is Goal.CONVERT:
        long_signals.repeat_exactly(editor.root)
        editor.commit()
    faults.repair(editor.root, [fault for fault in faults.faults_under(options.target.features) if fault.undo])
    editor.commit()


def _run_once(editor: ModelEditor, options: RewriteOptions) -> tuple[list[LayerOutcome], bool]:
    job = Job(options)
    was_edited = False
    for step in PASSES:
        if options.goal not in step.goals or not options.has(step.needs):
            continue
        for _ in range(_MOST_REPEATS):
            step.run(editor.root, job)
            has_edited = editor.commit()
            was_edited |= has_edited
            if not (has_edited and step.until_settled):
                break
    kernel_op.update_imports(editor.model)
    return job.outcomes, was_edited


def _updated(outcomes: list[LayerOutcome], later: list[LayerOutcome]) -> list[LayerOutcome]:
    """Describe each layer by the last round that rewrote it, with the nodes that all rounds folded into it."""
    by_layer = {(item.place, item.name): item for item in later}
    result = []
    for first in outcomes:
        second = by_layer.get((first.place, first.name), replace(first, folded_nodes=0))
        kept = first if first.was_rewritten and not second.was_rewritten else second
        result.append(replace(kept, folded_nodes=first.folded_nodes + second.folded_nodes))
    return result
