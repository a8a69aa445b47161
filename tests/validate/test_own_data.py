"""Folders of data, the measures of the field, and `--min`. Expected figures are counted by hand."""

import base64
import io
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.cases.onnx_layers import random_array
from tf2onnx_ctpad import CtpadError, check

Image = pytest.importorskip("PIL.Image")
V1 = Path(__file__).parents[1] / "data" / "v1"
IMAGE = "float[N,H,W,1] x"


def model(body, inputs=IMAGE, outputs="float[N,H,W,1] y"):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g({inputs}) => ({outputs}) {{{body}}}')


def constant(name, value):
    return f"{name} = Constant<value = float {{{value}}}>()"


def mask_above(level):
    return model(f"{constant('c', level)} g = Greater(x, c) y = Cast<to=2>(g)", outputs="uint8[N,H,W,1] y")


def ramp(count=100):
    """An image in which `count` pixels rise evenly from 0.005, and the rest are 0."""
    return np.where(np.arange(100) < count, np.arange(100) / 100 + 0.005, 0).astype(np.float32).reshape(1, 10, 10, 1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, value)


def test_dice_iou_and_agreement():
    """The reference has 50 pixels of class 1, and the model 48 of them."""
    report = check(mask_above(0.52), mask_above(0.5), data=ramp(), minimum={"dice": 0.97})
    (result,) = report.files
    assert result.classes == {0: {"dice": 100 / 102, "iou": 50 / 52}, 1: {"dice": 96 / 98, "iou": 48 / 50}}
    assert result.measures == {"dice": 96 / 98, "iou": 48 / 50, "agreement": 0.98} and report.passed
    for minimum in (None, {"dice": 0.98}, {"dice": 0.9, "agreement": 0.99}):
        assert not check(mask_above(0.52), mask_above(0.5), data=ramp(), minimum=minimum).passed


def test_a_small_class_that_vanishes_fails():
    report = check(mask_above(1), mask_above(0.99), data=ramp(), minimum={"dice": 0.4})
    assert not report.passed and report.files[0].measures == {"dice": 0, "iou": 0, "agreement": 0.99}


@pytest.mark.parametrize("ending, axis", [("Softmax<axis=-1>", -1), ("Softmax<axis=1>", 1), ("Identity", -1)])
def test_class_scores(ending, axis):
    x, bias = random_array([1, 20, 20, 5]), np.float32([0, 0.2, 0, 0, 0])
    expected, actual = x.argmax(-1), (x + bias).argmax(-1)
    shape = "[N,H,W,C]"
    values, spread = ("0, 0.2, 0, 0, 0", "5" if axis == -1 else "5,1,1")
    body = f"b = Constant<value = float[{spread}] {{{values}}}>() s = Add(x, b) y = {ending}(s)"
    ours, theirs = (model(text, f"float{shape} x", f"float{shape} y") for text in (body, f"y = {ending}(x)"))
    reading = "scores:-1" if ending == "Identity" else None
    (result,) = check(ours, theirs, data=np.moveaxis(x, -1, axis), reading=reading).files
    assert result.measures["agreement"] == (actual == expected).mean() < 1
    assert result.classes[1]["dice"] == 2 * (expected == 1).sum() / ((actual == 1).sum() + (expected == 1).sum())


@pytest.mark.parametrize("shape, name, decibels", [([1, 10, 10, 1], "psnr", 40), ([1, 100, 1], "snr", 36.99)])
def test_psnr_and_snr(shape, name, decibels):
    x = np.arange(100, dtype=np.float32).reshape(shape) % 2
    ours, theirs = (
        model(f"{constant('c', offset)} y = Add(x, c)", f"float{shape} x", f"float{shape} y") for offset in (0.01, 0)
    )
    report = check(ours, theirs, data=x, minimum={name: 35})
    assert report.passed and report.files[0].measures == {name: pytest.approx(decibels, abs=0.01)}
    assert not check(ours, theirs, data=x, minimum={name: 45}).passed
    assert json.loads(check(theirs, theirs, data=x).to_json())["after"]["files"][0]["measures"] == {name: 300}


def test_a_minimum_excuses_nothing_else():
    outputs = "bool[N,H,W,1] mask, float[N,H,W,1] y"
    ours, theirs = (
        model(f"{constant('c', 0.5)} mask = Greater(x, c) y = {op}(x)", outputs=outputs) for op in ("Tanh", "Identity")
    )
    assert not check(ours, theirs, data=ramp(), minimum={"dice": 0.5}).passed
    assert check(ours, theirs, data=ramp(), minimum={"dice": 0.5, "psnr": 10}).passed
    assert not check(model("y = Sqrt(x)"), model("y = Abs(x)"), data=ramp() - 0.01, minimum={"psnr": 0}).passed
    for minimum, text in [({"psnr": 30}, "suits no output"), ({"dice": 98}, "0 to 1"), ({"f1": 1}, "unknown measure")]:
        with pytest.raises(CtpadError, match=text):
            check(mask_above(0.5), mask_above(0.5), minimum=minimum)


def test_a_folder_is_reported_worst_first(cli):
    for count in (100, 55, 70):
        save(f"run[1]/{count}.npy", ramp(count))
    Path("run[1]/.DS_Store").write_text("hidden")
    Path("run[1]/notes.txt").write_text("no data")
    onnx.save(mask_above(0.52), "ours.onnx")
    onnx.save(mask_above(0.5), "theirs.onnx")
    flags = ["--min", "dice=0.9", "--json", "r.json", "--html", "r.html"]
    result = cli("check", "ours.onnx", "theirs.onnx", "--data", "run[1]", *flags, "--save-reference", "r.npz")
    assert result.code == 1 and "1 of 3 fall below dice=0.9. The lowest is 0.7500, on 55.npy" in result.out
    assert "3 file(s) were checked, and 1 passed over, which are no data: notes.txt" in result.out
    order = [f"{count}.npy" for count in (55, 70, 100)]
    assert re.findall(r"^\d+\.npy", result.out, re.MULTILINE) == order
    shell_made = ["--data", *(f"run[1]/{name}" for name in order)]
    for source in (["r.npz"], ["theirs.onnx", "--data", "run[1]/*.npy"], ["theirs.onnx", *shell_made]):
        assert cli("check", "ours.onnx", *source, *flags).code == 1
        files = json.loads(Path("r.json").read_text())["after"]["files"]
        assert [(item["file"], item["passed"]) for item in files] == list(zip(order, [False, True, True], strict=True))

    pictures = re.findall(r'base64,([^"]+)', Path("r.html").read_text())[:3]
    theirs, ours, differing = (np.asarray(Image.open(io.BytesIO(base64.b64decode(item)))) for item in pictures)
    coloured = [np.flatnonzero(np.ptp(picture, axis=-1)).tolist() for picture in (theirs, ours, differing)]
    assert coloured == [[50, 51, 52, 53, 54], [52, 53, 54], [50, 51]] and theirs[4, 0, 0] > theirs[1, 0, 0]


PAIR = model("y = Sub(a, b)", "float[N] a, float[N] b", "float[N] y")


@pytest.mark.parametrize(
    "first, second",
    [
        ("a/{}.npy", "b/{}.npy"),
        ("a/img_{}.npy", "b/mask_{}.npy"),
        ("case{}/flair.npy", "case{}/t1.npy"),
        ("{0}_w1_t{0}.npy", "{0}_w2_t{0}.npy"),
    ],
)
def test_files_for_several_inputs_pair_by_name(first, second):
    for number in (1, 2, 10):
        save(first.format(number), np.float32([number, number + 1]))
        save(second.format(number), np.float32([number, number]))
    data = {"a": first.format("*"), "b": second.format("*")}
    report = check(PAIR, PAIR, data=data, save_reference="r.npz")
    names = {f"{first.format(n).removeprefix('a/')}, {second.format(n).removeprefix('b/')}" for n in (1, 2, 10)}
    assert {result.file for result in report.files} == names
    assert [np.load("r.npz")[f"trial{number}_output0"].tolist() for number in range(3)] == [[0, 1]] * 3
    Path(second.format(10)).parent.joinpath("x").mkdir()
    Path(second.format(10)).unlink()
    save(second.format(11), np.float32([11]))
    with pytest.raises(CtpadError, match=f"{first.format(10)} has no partner for b"):
        check(PAIR, PAIR, data=data)


def test_python_takes_lists():
    same = model("y = Abs(x)")
    save("one.npy", ramp())
    for data, count in [
        ([ramp(), ramp(50), "one.npy"], 3),
        ({"x": [ramp(), ramp(50)]}, 2),
        ([{"x": ramp()}, {"x": Path("one.npy")}], 2),
        (Path().glob("*.npy"), 1),
        ({"x": iter([ramp(), ramp(50)])}, 2),
        ([ramp()[0], ramp(50)[0]], 1),  # These stack into one batch.
        ({"x": ramp().tolist()}, 1),
    ]:
        assert len(check(same, same, data=data, html="r.html").files) == count
    assert "The worst files" in Path("r.html").read_text()
    for data, text in [([], "empty list"), ("*.png", "matches"), ("one.npy", "also reads")]:
        with pytest.raises(CtpadError, match=text):
            check(same, same, data=data, html="one.npy" if "reads" in text else None)


def test_a_bad_file_among_many_is_named_and_no_bundle_is_left():
    save("data/1.npy", ramp())
    save("data/2.npy", ramp()[0])
    with pytest.raises(CtpadError, match=r"2\.npy"):
        check(model("y = Abs(x)"), model("y = Abs(x)"), data="data", save_reference="r.npz")
    assert [path.name for path in Path().iterdir()] == ["data"]


def test_each_file_of_a_folder_starts_from_the_first_state():
    chunks = np.load(V1 / "state_tensorflow.npz")
    for name in "ab":
        save(f"data/{name}.npy", chunks["x"][0])
    assert check(V1 / "state.onnx", V1 / "state.onnx", data="data", save_reference="r.npz").passed
    np.testing.assert_allclose(np.load("r.npz")["trial4_output0"], chunks["y"][0], atol=1e-5)
    assert check(V1 / "state.onnx", "r.npz").passed


def test_a_terminal_gets_a_progress_bar(cli, monkeypatch):
    for number in range(3):
        save(f"data/{number}.npy", ramp())
    onnx.save(mask_above(0.5), "m.onnx")
    for name, value in {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    assert re.search(r"Checking.*\d/3", cli("check", "m.onnx", "m.onnx", "--data", "data").err)


@pytest.mark.sweep
def test_memory_does_not_grow_with_the_number_of_files():
    random = np.random.default_rng(0)
    for number in range(100):
        Image.fromarray(random.integers(0, 256, (192, 192), np.uint8)).save(f"{number:02}.png")

    def peak(source, **options):
        tracemalloc.start()
        check(mask_above(0.52), source, minimum={"dice": 0.9}, html="r.html", **options)
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    peak(mask_above(0.5), data="00.png")  # This one imports what is needed.
    few, many = (peak(mask_above(0.5), data=f"{n}?.png", save_reference=f"{len(n)}.npz") for n in ("0", "[0-9]"))
    assert many < 1.2 * few and peak("5.npz") < 1.2 * peak("1.npz")


def head(name, bias, activation="Identity"):
    """A layer that gives 8 x - 4 + `bias` in each of as many channels as `bias` has."""
    count = len(bias)
    return (
        f"{name}w = Constant<value = float[1,{count}] {{{', '.join(['8'] * count)}}}>() {name}p = MatMul(x, {name}w) "
        f"{name}b = Constant<value = float[{count}] {{{', '.join(str(value - 4) for value in bias)}}}>() "
        f"{name}s = Add({name}p, {name}b) {name} = {activation}({name}s) "
    )


def verdict(body, minimum, right, wrong, outputs="float[N,H,W,C] y"):
    return check(*(model(body(value), outputs=outputs) for value in (wrong, right)), data=ramp(), minimum=minimum)


def test_joined_heads_are_masks_and_not_scores():
    def joined(second):
        return lambda bias: head("a", [bias], "Sigmoid") + head("b", [bias], second) + "y = Concat<axis=3>(a, b)"

    assert verdict(joined("Sigmoid"), {"dice": 0.9}, 0, -9).files[0].measures["dice"] == 0
    assert verdict(joined("Sigmoid"), {"dice": 0.9}, 0, 0.01).passed
    assert not verdict(joined("Identity"), {"dice": 0.1}, 0, 0.01).passed  # No one reading covers both heads.


def test_a_mask_that_overshoots_is_still_cut_at_a_half():
    def overshooting(scale):
        return f"{constant('c', 0.05)} {constant('s', scale)} d = Sub(x, c) y = Mul(d, s)"

    report = verdict(overshooting, {"dice": 0.9}, 1, 0.3)
    assert report.files[0].classes[1]["dice"] == 0 and report.files[0].reading == "probabilities, each cut at 0.5"
    assert "logits, each cut at 0" in verdict(lambda bias: head("y", [bias]), {"dice": 0.9}, 0, 0.01).notes[-1]


def test_more_classes_than_rows_behind_a_reshape():
    def reshaped(bias):
        return head("a", [bias, 0.5, *[0] * 18]) + "shape = Shape(a) y = Reshape(a, shape)"

    assert verdict(reshaped, {"agreement": 0.9}, 0, 1).files[0].measures["agreement"] == 0


def test_a_guess_among_several_outputs_excuses_none(cli):
    def two(shift):
        return head("scores", [0, 1]) + head("Flow", [shift, shift + 1])

    outputs = "float[N,H,W,2] scores, float[N,H,W,2] Flow"
    assert verdict(two, {"dice": 0.9}, 0, 0, outputs).passed
    report = verdict(two, {"dice": 0.9}, 0, 0.01, outputs)
    assert not report.passed and not verdict(two, {"scores:dice": 0.9}, 0, 0.01, outputs).passed
    save("x.npy", ramp())
    for name, shift in (("ours", 0.01), ("theirs", 0)):
        onnx.save(model(two(shift), outputs=outputs), f"{name}.onnx")
    command = ["check", "ours.onnx", "theirs.onnx", "--data", "x.npy", "--min", "dice=0.9"]
    assert "--min Flow:psnr=VALUE" in cli(*command).out
    assert [cli(*command, "--min", f"Flow:PSNR={least}").code for least in (50, 70)] == [0, 1]
    with pytest.raises(CtpadError, match="names no output"):
        verdict(two, {"lost:dice": 0.9}, 0, 0, outputs)


@pytest.mark.parametrize("bias, activation", [([-4.5], "Sigmoid"), ([1, 0], "Softmax"), ([-4.5], "Identity")])
def test_a_reference_with_no_foreground_is_no_pass(bias, activation):
    with pytest.raises(CtpadError, match=r"no foreground in 'y'.*from 0.005 to 0.995.*--normalize"):
        verdict(lambda _: head("y", bias, activation), {"dice": 0.9}, 0, 0)
    assert not verdict(lambda _: head("y", [0], "Sigmoid"), {"dice": 0.9}, 0, 0).warnings
