"""The whole space of TensorFlow layers: the oracle against TensorFlow, and our conversion against the oracle."""

import onnx
import pytest

from lab.cases import tf_layers
from lab.cases.layer_space import draw
from support import SHAPE_ARITHMETIC, STRATEGIES, assert_close, assert_safe_for_cuda, open_session, ops, sampled
from tf2onnx_ctpad import convert, fix

SEEDS = range(200)


def converted(seed):
    """Each strategy takes its turn in the conversion itself; the others start from that result."""
    spec = draw(seed)
    strategy = "crop" if spec.dtype == "float64" else STRATEGIES[seed % len(STRATEGIES)]
    first = convert.from_function(*tf_layers.build(spec), opset=spec.opset, strategy=strategy)[0]
    others = {} if strategy == "subpixel" else {name: fix(first, strategy=name, verify=False) for name in STRATEGIES}
    return others | {strategy: first}


def assert_matches_oracle(model, spec, library=None):
    session = open_session(model, library)
    for sized in spec.at_every_size():
        assert_close(session.run(None, sized.feed())[0], sized.arranged(sized.expected))


def test_the_draws_cover_the_space():
    specs = [draw(seed) for seed in SEEDS]
    counts = {
        "rank": 3,
        "padding": 3,
        "dtype": 3,
        "knowledge": 5,
        "nesting": 4,
        "opset": 6,
        "depthwise": 2,
        "groups": 3,
    }
    assert {name: len({getattr(spec, name) for spec in specs}) for name in counts} == counts


@pytest.mark.parametrize("seed", sampled(SEEDS, 60))
def test_oracle_agrees_with_tensorflow(seed):
    spec = draw(seed)
    assert_close(tf_layers.tensorflow_output(spec), spec.arranged(spec.expected))


@pytest.mark.parametrize("seed", sampled(SEEDS, 30))
def test_conversion_agrees_with_oracle(seed, request):
    spec = draw(seed)
    models = converted(seed)
    for strategy, model in models.items():
        assert_matches_oracle(model, spec)
        onnx.checker.check_model(model, full_check=True)
        if strategy != "explicit":
            assert_safe_for_cuda(model)
        if strategy != "kernel":
            assert "ctpad" not in [item.domain for item in model.opset_import]
        if spec.knowledge != "size as input" and spec.nesting == "none" and spec.filter_kind == "constant":
            assert not SHAPE_ARITHMETIC & set(ops(model))
            if strategy == "crop" and spec.dtype != "float64":
                assert [op for op in ops(model) if op != "Transpose"] in (["ConvTranspose"], ["ConvTranspose", "Slice"])
            if strategy == "subpixel":
                assert "ConvTranspose" not in ops(model)
    if "kernel" in models and spec.dtype != "float64":
        assert "PaddedConvTranspose" in ops(models["kernel"])
        assert_matches_oracle(models["kernel"], spec, request.getfixturevalue("library"))
