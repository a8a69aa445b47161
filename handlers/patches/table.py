"""Every change that we make to tf2onnx, with its guard and its reason."""

from __future__ import annotations

from tf2onnx import graph, tfonnx
from tf2onnx.optimizer.transpose_optimizer import TransposeOptimizer

from tf2onnx_ctpad_handlers.patches import building, mapping, reading, workarounds
from tf2onnx_ctpad_handlers.patches.patch import Guard, Patch

# fmt: off
PATCHES = [
    Patch(tfonnx, "graphs_from_tf", ("tf_graph", "input_names", "output_names", "shape_override"),
          Guard.NOTES_ONLY, reading.read_tensorflow,
          "It takes an input of unknown rank for a scalar, and bfloat16 for float16"),
    Patch(tfonnx, "graphs_from_tflite", ("tflite_path",),
          Guard.NOTES_ONLY, reading.read_tflite,
          "It drops a custom op's options, so we must know which file to read them from"),
    Patch(tfonnx, "graphs_from_tfjs", (),
          Guard.NOTES_ONLY, reading.read_tfjs,
          "It calls numpy.product, which NumPy 2 removed"),
    Patch(tfonnx, "process_graphs", (),
          Guard.OUR_CALL, workarounds.keep_custom_ops_private,
          "It registers one call's custom ops for good, so a later conversion would silently use them"),
    Patch(tfonnx, "rewrite_biasadd_with_conv2d", ("g", "ops"),
          Guard.OUR_OPSET, mapping.keep_bias_separate,
          "It forgets the BiasAdd's layout, and renames the layer"),
    Patch(tfonnx, "tensorflow_onnx_mapping", ("g", "ops_mapping", "is_tflite"),
          Guard.OUR_OPSET, mapping.map_nodes,
          "Our patterns must run before any node is converted, and it swallows the errors of handlers"),
    Patch(TransposeOptimizer, "post_optimize_action", (),
          Guard.OUR_OPSET, workarounds.skip,
          "It respells Transposes as Reshapes, which hides them from our layout pass and can use stale shapes"),
    Patch(graph.Node, "update_proto", (),
          Guard.OUR_CALL, workarounds.leave_constants_alone,
          "After each optimiser it copies every weight into a message that is never read, and never freed"),
    Patch(graph.Graph, "make_model", ("external_tensor_storage",),
          Guard.OUR_OPSET, building.make_model,
          "Our passes run on the finished model"),
]
# fmt: on
