"""Each layer and activation of the installed Keras is right, or is refused by name and listed in the manual."""

import pytest

from lab.cases import keras_catalogue
from lab.cases.onnx_layers import random_array
from support import assert_close, assert_safe_for_cuda, run, sampled
from tf2onnx_ctpad import CtpadError, convert


@pytest.mark.parametrize("is_fixed", sampled([False, True], 1), ids=["any size", "fixed"])
@pytest.mark.parametrize("name", keras_catalogue.names())
def test_right_or_refused_by_name(name, is_fixed):
    if name.startswith("ConvLSTM") and not is_fixed:
        pytest.skip("Keras builds this layer only at fixed sizes")
    model, shape = keras_catalogue.build(name, is_fixed)
    if keras_catalogue.is_refused(name, is_fixed):
        with pytest.raises(CtpadError, match=name):
            convert.from_keras(model, verify=False)
        return
    converted, _ = convert.from_keras(model, verify=False)
    assert_safe_for_cuda(converted)
    x = random_array(shape if is_fixed else [3, *(size + 1 for size in shape[1:-1]), shape[-1]])
    assert_close(run(converted, x), model(x, training=False), 5e-5)
