"""`Runner`. Values come from the CPU. Captures and replays are those of the real provider, on pretend libraries."""

import json
import weakref
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.cases.onnx_layers import random_array
from lab.gpu import pretend
from support import assert_close, parsed_model
from tf2onnx_ctpad import CtpadError, CtpadWarning, Runner
from tf2onnx_ctpad.ir.storage import load
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.bound_model import BoundModel

V1 = Path(__file__).parents[1] / "data" / "v1"
STORED = np.load(V1 / "state_tensorflow.npz")


def assert_follows_tensorflow(run):
    results = [run({"x": x}) for x in STORED["x"]]  # No call may change what an earlier one returned.
    for outputs, expected in zip(results, STORED["y"], strict=True):
        (actual,) = outputs.values()
        assert_close(actual, expected)


def test_state_is_carried_and_reset(tmp_path):
    onnx.save(onnx.load(V1 / "state.onnx"), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for path in (V1 / "state.onnx", tmp_path / "m.onnx"):
        runner = Runner(path)
        assert_follows_tensorflow(runner.run)
        runner.reset()
        with pytest.raises(CtpadError, match="cannot run"):  # A failed call leaves the state as it was.
            runner(np.zeros((1, 4, 3), np.float32))
        assert_follows_tensorflow(runner)


@pytest.mark.skipif(availability.release() < (1, 23), reason="CUDA graphs need onnxruntime 1.23")
def test_the_buffers_of_a_graph_give_the_right_values_on_the_cpu():
    model = BoundModel(load(V1 / "state.onnx"), sessions.SessionSettings())
    model._most_graphs = 1  # The CPU provider captures nothing, but runs on the same fixed buffers.
    for _ in range(2):
        assert_follows_tensorflow(lambda feed: deepcopy(model.run(feed)))  # A GPU's outputs are copied to the host.
        model.run({"x": random_array([1, 9, 2])})
        model.reset()
    assert len(model._graphs) == 1


def test_earlier_inputs_are_released():
    runner, x = Runner(V1 / "state.onnx", "cpu"), STORED["x"][0].copy()
    reference = weakref.ref(x)
    runner(x)
    del x
    for later in STORED["x"]:
        runner(later)
    assert reference() is None


def test_inputs_of_every_kind():
    model = parsed_model("f = Cast<to=1>(k) y = Mul(x, f)", "float[N,M] x, int32 k")
    runner, x = Runner(model, "cpu"), random_array([3, 4])
    for value in (x, x.T, x[:, ::2], x[:0]):
        assert np.array_equal(runner({"x": value, "k": np.int32(2)})["y"], value * 2)
    with pytest.raises(CtpadError, match="x, k"):
        runner(x)
    strings = Runner(parsed_model("y = Cast<to=1>(x)", "string[N] x"), "cpu")
    assert strings(np.array(["1.5"], object))["y"].tolist() == [1.5]
    with pytest.warns(CtpadWarning, match="cuda_graph has no effect"):
        Runner(model, "cpu", cuda_graph=True)


CALLS = """
import json, numpy, os
from tf2onnx_ctpad import Runner
runner = Runner(sys.argv[1], "cuda", cuda_graph=True, max_graphs=2)
report = []
for frames in (4, 4, 6, 4, 6, 8, 8, 4):
    open(os.environ["PRETEND_CUDNN_LOG"], "w").close()
    (y,) = runner(numpy.ones((1, frames, 2), "f")).values()
    events = open(os.environ["PRETEND_CUDNN_LOG"]).read().split()
    report.append([y.shape[1], events.count("capture"), events == ["replay"], "replay" in events])
    runner.reset() if frames == 6 else None
print(json.dumps(report))
"""


def test_it_captures_once_for_each_shape_and_then_replays(null_libraries, tmp_path):
    process, _ = pretend.run(CALLS, tmp_path, str(V1 / "state.onnx"))
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
    sizes, captures, only_replays, replays = zip(*json.loads(process.stdout), strict=True)
    assert sizes == (12, 12, 16, 12, 16, 20, 20, 12)
    assert captures == (1, 0, 1, 0, 0, 0, 0, 0)
    assert only_replays == (False, True, False, True, True, False, False, True)
    assert replays[5:7] == (False, False)  # A size beyond the bound never gets an old graph.


def test_a_model_that_a_replay_would_get_wrong_runs_without_graphs(null_libraries, tmp_path):
    models = {
        "copies between": parsed_model("a = Relu(x) b = Atan(a) y = Relu(b)"),
        "is random": parsed_model("n = RandomNormalLike(x) y = Add(x, n)"),
        "on the host": parsed_model("a = Relu(x) y = Reshape(a, k)", "float[N,2,H,W] x, int64[1] k"),
    }
    for number, model in enumerate(models.values()):
        onnx.save(model, tmp_path / f"{number}.onnx")
    code = """
import numpy
from tf2onnx_ctpad import Runner
for number in range(3):
    feed = {"x": numpy.ones((1, 2, 3, 3), "f")} | ({"k": numpy.array([-1])} if number == 2 else {})
    Runner(f"{number}.onnx", "cuda", options={"enable_cuda_graph": True}).run(feed)
"""
    process, events = pretend.run(code, tmp_path)
    assert (process.returncode, events) == (0, []) and all(reason in process.stderr for reason in models), (
        process.stderr
    )
