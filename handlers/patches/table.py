"""Every change that we make to tf2onnx, with its guard and its reason."""

from __future__ import annotations

from tf2onnx import graph, optimizer, tf_loader, tfonnx, utils

from tf2onnx_ctpad_handlers.patches import building, mapping, nchw, optimisers, reading, saving, weights, workarounds
from tf2onnx_ctpad_handlers.patches.patch import Guard, Patch


def _switched_off(rewriter: str, reason: str) -> Patch:
    return Patch(tfonnx, rewriter, ("g", "ops"), Guard.OUR_OPSET, workarounds.rewrite_nothing, reason)


# fmt: off
PATCHES = [
    Patch(tf_loader, "from_function", ("func", "input_names", "output_names"),
          Guard.ASKED_FOR, reading.freeze_function,
          "It drops assignments, freezes random seeds, turns captured tensors into inputs, and copies every weight"),
    Patch(tf_loader, "from_trackable", ("trackable", "concrete_func"),
          Guard.ASKED_FOR, workarounds.keep_captures,
          "It takes a function's lookup tables out of its captures, and does not put them back"),
    Patch(tf_loader, "freeze_session", ("sess", "input_names", "output_names"),
          Guard.ASKED_FOR, reading.freeze_session,
          "It freezes the variables that a TensorFlow 1 graph assigns"),
    Patch(tf_loader, "_from_saved_model_v2", ("model_path", "tag", "signature_def", "concrete_function_index"),
          Guard.ASKED_FOR, reading.choose_signature,
          "It takes the first signature, whichever that is"),
    Patch(tf_loader, "tf_optimize", ("input_names", "output_names", "graph_def"),
          Guard.ASKED_FOR, reading.optimise_graph,
          "It leaves jit-compiled calls and complex numbers in a frozen graph"),
    Patch(tfonnx, "graphs_from_tf", ("tf_graph", "input_names", "output_names", "shape_override"),
          Guard.ASKED_FOR, reading.read_tensorflow,
          "It takes an input of unknown rank for a scalar, and bfloat16 for float16"),
    Patch(tfonnx, "compute_const_folding_using_tf", ("g",),
          Guard.ASKED_FOR, reading.fold_all_but_random_ops,
          "It computes TruncatedNormal and Multinomial once, as if they were constants"),
    Patch(tfonnx, "graphs_from_tflite", ("tflite_path",),
          Guard.ASKED_FOR, reading.read_tflite,
          "It fails on variables, ignores a pinned shape, and drops a custom op's options"),
    Patch(tfonnx, "graphs_from_tfjs", (),
          Guard.ASKED_FOR, reading.read_tfjs,
          "It calls numpy.product, which NumPy 2 removed"),
    Patch(tfonnx, "process_graphs", (),
          Guard.OUR_CALL, workarounds.keep_custom_ops_private,
          "It registers one call's custom ops for good, so a later conversion would silently use them"),
    Patch(tfonnx, "transpose_inputs", ("ctx",),
          Guard.OUR_OPSET, nchw.inputs_channels_first,
          "It takes only rank 4, and passes over a name that matches nothing"),
    Patch(tfonnx, "transpose_outputs", ("ctx",),
          Guard.OUR_OPSET, nchw.outputs_channels_first,
          "It does the same for outputs"),
    _switched_off("rewrite_biasadd_with_conv2d", "It forgets the BiasAdd's layout, and renames the layer"),
    _switched_off("rewrite_conv2d_with_pad", "It overwrites the pads that the convolution has"),
    _switched_off("rewrite_conv_dilations", "It guesses the pads at dynamic sizes, and edits nodes that others read"),
    _switched_off("rewrite_dropout", "It writes a Dropout that does nothing"),
    _switched_off("rewrite_eye", "It makes every identity matrix square"),
    _switched_off("rewrite_flatten", "It does not check whose batch size the Reshape takes"),
    _switched_off("rewrite_gru_tf2", "It checks neither the loop's condition nor which step it reads"),
    _switched_off("rewriter_lstm_tf2", "It does the same, and takes activations that cuDNN lacks"),
    _switched_off("rewrite_quantize_and_dequantize", "It ignores the bits, a narrow range and the way of rounding"),
    _switched_off("rewrite_random_normal", "It gives every random op the seed 0, so that two are equal"),
    _switched_off("rewrite_random_uniform", "It does not check what is added to the random values"),
    _switched_off("rewrite_random_uniform_fold_const", "It takes a constant of any shape for the range's limit"),
    _switched_off("rewrite_tfl_rfft", "It takes only a transform whose one reader is its magnitude"),
    Patch(tfonnx, "tensorflow_onnx_mapping", ("g", "ops_mapping", "is_tflite"),
          Guard.OUR_OPSET, mapping.map_nodes,
          "Our idioms must run before any node is converted, and it swallows the errors of handlers"),
    Patch(optimizer, "optimize_graph", ("graph", "catch_errors", "optimizers"),
          Guard.OUR_OPSET, optimisers.run_the_safe_ones,
          "Its optimisers change results and take quadratic time. Our passes do their work"),
    Patch(graph.Node, "get_tensor_value", ("as_list",),
          Guard.OUR_CALL, weights.read,
          "A large constant only refers to its value"),
    Patch(graph.Node, "set_tensor_value", ("new_val",),
          Guard.OUR_CALL, weights.write,
          "It would copy a large constant into the graph"),
    Patch(graph.Node, "update_proto", (),
          Guard.OUR_CALL, workarounds.leave_constants_alone,
          "It copies every constant into a message that is never read, and never freed"),
    Patch(graph.Graph, "make_model", ("external_tensor_storage",),
          Guard.OUR_OPSET, building.make_model,
          "The plugin has no later chance to run our passes. It also stores the source's whole path"),
    Patch(utils, "save_protobuf", ("path", "message"),
          Guard.ASKED_FOR, saving.save_protobuf,
          "It writes a model that nothing has tried, over the earlier file and not atomically"),
    Patch(utils, "save_onnx_zip", ("target_path", "model_proto", "external_tensor_storage"),
          Guard.ASKED_FOR, saving.save_zip,
          "It does the same for a large model"),
]
# fmt: on
