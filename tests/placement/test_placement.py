"""The real CUDA provider's placement, on CUDA libraries that do nothing. No value is computed here."""

import os
import subprocess
import sys

import onnx
import pytest

from lab.cases.networks import NETWORKS, network
from lab.cases.onnx_layers import draw
from support import attributes
from tf2onnx_ctpad import audit, fix


@pytest.mark.parametrize("name", NETWORKS)
def test_every_node_of_a_network_is_on_cuda(name, place):
    net = network(name, width=4)
    ours = net.ours()
    models = [ours, *(fix(ours, strategy=strategy, verify=False) for strategy in ("grow", "subpixel", "kernel"))]
    is_static = "any size" not in name and name != "1D U-Net"
    *placements, other = place(*models, net.stock() if is_static else fix(ours, strategy="explicit"))
    for placement in placements:
        assert (placement.op_types(on_cpu=True), placement.copies) == ([], 0)
        assert {"Conv", "ConvTranspose"} & set(placement.op_types(on_cpu=False))
    assert "ConvTranspose" in other.op_types(on_cpu=True) and other.copies >= 2


def test_static_1d_unet_is_on_cuda(place):
    from tf2onnx_ctpad import convert
    from tf2onnx_ctpad.cli.demo_networks import unet

    (placement,) = place(convert.from_keras(unet((32,), width=2, depth=2))[0])
    assert (
        placement.op_types(on_cpu=True),
        placement.copies,
        placement.op_types(on_cpu=False).count("ConvTranspose"),
    ) == ([], 0, 2)


def test_audit_agrees_with_the_provider_and_fix_satisfies_it(place):
    models = [draw(seed)[0] for seed in range(200)]
    fixed = [fix(model, verify=False) for model in models]
    placements = place(*models, *fixed)
    for model, placement in zip(models + fixed, placements, strict=True):
        flagged_on_purpose = "output_shape" in attributes(model.graph.node[0])
        assert audit(model).layers[0].on_gpu == (
            "ConvTranspose" in placement.op_types(on_cpu=False) and not flagged_on_purpose
        )
    assert 40 < sum("ConvTranspose" in placement.op_types(on_cpu=True) for placement in placements[:200]) < 160
    assert all("ConvTranspose" in placement.op_types(on_cpu=False) for placement in placements[200:])


def test_null_libraries_are_not_taken_for_a_gpu(null_libraries, tmp_path):
    onnx.save(draw(0)[0], tmp_path / "m.onnx")
    command = [sys.executable, "-m", "tf2onnx_ctpad", "check", "m.onnx", "--onnx", "m.onnx", "--provider", "cuda"]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"LD_LIBRARY_PATH": str(null_libraries)}, capture_output=True, text=True
    )
    assert result.returncode == 2 and "CUDA is not usable" in result.stderr


def test_a_layer_whose_weights_come_from_a_shape_is_on_cuda(place):
    from lab.gpu.gpu_pack import layer_case

    cases = [layer_case(seed) for seed in (7, 27, 28, 30, 59, 69, 97, 110)]
    for answer in place(*(onnx.load_from_string(case.models["crop"]) for case in cases)):
        assert "ConvTranspose" in answer.op_types(on_cpu=False) and "ConvTranspose" not in answer.op_types(on_cpu=True)


def test_label_maps_and_normalisations_cause_no_copy(place):
    import tensorflow as tf

    from tf_support import converted, keras_of, stacked, up

    keras = keras_of(2)
    norm = stacked(keras, [None, None, None, 2], keras.layers.LayerNormalization())
    bodies = [
        lambda x: up(tf.one_hot(tf.argmax(up(x), -1), 2)),
        lambda x: up(norm(up(x))),
        lambda x: up(tf.compat.v1.nn.fused_batch_norm(up(x), [1.0, 2.0], [0.0, 1.0])[0]),
    ]
    models = [converted(body, shape) for body in bodies for shape in ([1, 4, 4, 2], [None, None, None, 2])]
    assert [answer.copies for answer in place(*models)] == [0] * 6
