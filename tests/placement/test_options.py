"""`--option`, and what `audit` says of it. The oracle is the real provider under that option, on pretend libraries."""

import json

import numpy as np
import onnx
import pytest

from lab.cases.onnx_layers import layer_model, random_array
from lab.gpu import pretend
from support import parsed_model
from tf2onnx_ctpad import CtpadError, CtpadWarning, audit, check, fix, session
from tf2onnx_ctpad.bench.race import Result, leaders
from tf2onnx_ctpad.runtime.timing import Timing

W = random_array([2, 2, 3, 3])
BRANCH = "g() => (float[] o) { o = Neg(x) }"
LAYER = fix(layer_model([1, 2, "h", "w"], W, random_array([2]), strides=[2, 2], pads=[0, 0, 1, 1]))
COMMAND = "from tf2onnx_ctpad.cli.main import main; sys.exit(main())"


def failures_under(option, models, folder):
    for number, model in enumerate(models):
        onnx.save(model, folder / f"{number}.onnx")
    code = f"""
import numpy, onnxruntime
for number in range({len(models)}):
    try:
        providers = [("CUDAExecutionProvider", {{{option!r}: "1"}})]
        opened = onnxruntime.InferenceSession(f"{{number}}.onnx", providers=providers, enable_fallback=0)
        opened.run(None, {{"x": numpy.ones((1, 2, 4, 4), "f")}})
        print(False)
    except Exception:
        print(True)
"""
    return [word == "True" for word in pretend.run(code, folder)[0].stdout.split()]


def test_cuda_graph_follows_the_provider(null_libraries, cli, tmp_path):
    models = [
        LAYER,
        parsed_model("s = Shape(x) d = Add(s, s) h = Sub(d, s) r = Relu(x) y = Reshape(r, h)"),
        parsed_model("a = Relu(x) b = Atan(a) y = Relu(b)"),
        parsed_model(
            f"m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m) y = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}>"
        ),
    ]
    reports = [audit(model, placement=True, options={"enable_cuda_graph": 1}) for model in models]
    refused = failures_under("enable_cuda_graph", models, tmp_path)
    assert refused == [False, False, True, True] == [not report.placement.cuda_graph for report in reports]
    assert [any("fails on" in item.message for item in report.findings) for report in reports] == refused
    assert "another input size" in reports[0].findings[0].message
    assert "'b' (Atan) causes a copy" in cli("audit", tmp_path / "2.onnx").out
    assert json.loads(cli("audit", tmp_path / "0.onnx", "--json").out)["placement"]["cuda_graph"] is True


def test_what_the_provider_would_replay_wrongly_is_an_obstacle_too(null_libraries):
    noisy = parsed_model("n = RandomNormalLike(x) y = Add(x, n)")
    sized = parsed_model("a = Relu(x) y = Reshape(a, k)", "float[N,2,H,W] x, int64[1] k")
    unused = parsed_model("y = Relu(x)", "float[N,2,H,W] x, bool training")
    obstacles = [audit(model, placement=True).placement.cuda_graph_obstacles for model in (noisy, sized, unused)]
    assert "random" in obstacles[0][0] and "'k'" in obstacles[1][0] and obstacles[2] == ()


def test_fused_bias(null_libraries, tmp_path):
    models = [LAYER, fix(LAYER, strategy="kernel"), fix(LAYER, strategy="subpixel"), layer_model([1, 2, 4, 4], W)]
    warned = [not audit(model, options={"fuse_conv_bias": 1, "prefer_nhwc": 1}).ok for model in models]
    assert "wrong from the second run on" in audit(models[-1], options={"fuse_conv_bias": 1}).findings[0].message
    assert warned == failures_under("fuse_conv_bias", models, tmp_path) == [True, True, False, False]


def test_options_reach_the_provider(null_libraries, cli, refused, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(
        parsed_model("a = Relu(x) b = ConvTranspose<kernel_shape=[3,3]>(a, a) y = Relu(b)", "float[2,2,3,3] x"), path
    )
    for option, has_copies in (("prefer_nhwc=0", False), ("prefer_nhwc=true", True)):
        assert (
            bool(json.loads(cli("audit", path, "--json", "--option", option).out)["placement"]["copies"]) == has_copies
        )
        assert (
            bool(json.loads(cli("check", path, path, "--json", "--option", option).out)["after"]["copies"])
            == has_copies
        )
    assert "no option 'prefer_nhcw'" in refused("audit", path, path, "--option", "prefer_nhcw=1")
    assert "value given for 'prefer_nhwc'" in refused("check", path, path, "--option", "prefer_nhwc=yes")
    assert "NAME=VALUE" in refused("bench", path, "--option", "prefer_nhwc")
    process, _ = pretend.run(COMMAND, tmp_path, "bench", "m.onnx", "--option", "nonsense=1")
    assert process.returncode == 2 and "no option 'nonsense'" in process.stderr


def test_session_entries_on_the_cpu():
    with pytest.warns(CtpadWarning, match="no effect on the CPU.*prefer_nhwc=1"):
        opened = session(LAYER, "cpu", options={"session.disable_prepacking": True, "prefer_nhwc": 1})
    assert opened.get_session_options().get_session_config_entry("session.disable_prepacking") == "1"
    assert check(LAYER, LAYER, options={"session.disable_prepacking": 1}).options == {"session.disable_prepacking": "1"}
    with pytest.raises(CtpadError, match="must map names"):
        session(LAYER, options=["prefer_nhwc=1"])


def test_check_with_cuda_graphs_never_replays_another_size(null_libraries, tmp_path):
    onnx.save(LAYER, tmp_path / "m.onnx")
    arguments = [
        "check",
        "m.onnx",
        "m.onnx",
        "--no-before",
        "--json",
        "--atol",
        "1e30",
        "--option",
        "enable_cuda_graph=1",
    ]
    process, events = pretend.run(COMMAND, tmp_path, *arguments)
    report = json.loads(process.stdout)
    assert report["passed"] and events.count("capture") == len(report["trials"]) == 3


def test_a_winner_needs_a_range_of_its_own():
    def result(name, low, high, agrees=True):
        return Result(name, agrees=agrees, timing_ms=Timing((low + high) / 2, low, high, 9))

    field = [result("b", 3, 4), result("a", 1, 2), result("wrong", 0, 1, agrees=False)]
    assert [item.variant for item in leaders(field)] == ["a"]
    assert [item.variant for item in leaders([*field, result("wide", 1.9, 9)])] == ["a", "wide"]


# No time means anything on pretend libraries, so these are made up: `fast` decides which candidates get a short one.
RIGGED = """
from tf2onnx_ctpad.bench import race
from tf2onnx_ctpad.runtime.timing import Timing
race.interleaved = lambda calls, *_, **__: {{name: Timing(*[1 if {fast} else 2] * 3, 9) for name in calls}}
"""


@pytest.mark.parametrize("winner", ["subpixel with prefer_nhwc=1, fuse_conv_bias=1", "grow with enable_cuda_graph=1"])
def test_bench_races_the_options_and_its_snippet_runs(winner, null_libraries, tmp_path):
    onnx.save(LAYER, tmp_path / "m.onnx")
    arguments = ["bench", "m.onnx", "--atol", "1e30", "-o", "best.onnx", "--json", "r.json"]
    process, _ = pretend.run(RIGGED.format(fast=f"name == {winner!r}") + COMMAND, tmp_path, *arguments)
    report = json.loads((tmp_path / "r.json").read_text())
    assert f"Winner: {winner}." in process.stdout and process.stdout.rstrip().endswith(report["snippet"])
    assert len({tuple(item["options"]) for item in report["candidates"]}) == 6  # No fused bias without prefer_nhwc.
    both = {"prefer_nhwc": "1", "fuse_conv_bias": "1"}
    fused = {item["variant"]: item["skipped"] for item in report["candidates"] if item["options"] == both}
    assert "has a bias" in fused["grow"] and fused["subpixel"] is None
    x = np.ones((1, 2, 4, 4), np.float32).tolist()
    call = f"import numpy; x = numpy.array({x}, 'f'); runner(x) if 'runner' in dir() else session.run(None, {{'x': x}})"
    process, events = pretend.run(f"{report['snippet']}\n{call}", tmp_path)
    assert process.returncode == 0 and ("capture" in events) == ("graph" in winner), process.stderr
    assert all(repr(name) in report["snippet"] for name in report["winner"]["options"])


def test_bench_declares_no_winner_when_ranges_overlap(null_libraries, tmp_path):
    onnx.save(LAYER, tmp_path / "m.onnx")
    arguments = ["bench", "m.onnx", "--atol", "1e30", "--option", "prefer_nhwc=0", "--option", "fuse_conv_bias=0"]
    process, _ = pretend.run(RIGGED.format(fast="name.startswith('grow')") + COMMAND, tmp_path, *arguments)
    assert process.returncode == 0 and "no winner" in process.stdout and "import" not in process.stdout
