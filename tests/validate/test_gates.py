"""Faults are planted in models with each kind of output. No gate that should see one may pass it."""

import itertools
import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import parsed_model, run, sampled
from tf2onnx_ctpad import CtpadError, check, fix


def by_argmax(y):
    return y.argmax(1)[:, None] == np.arange(y.shape[1])[:, None, None]


# Each kind has its last ops, and what its user takes for the masks of its classes. Values have none.
KINDS = {
    "softmax": ("o = Softmax<axis=1>(z)", by_argmax),
    "logits of classes": ("o = Identity(z)", by_argmax),
    "logits of labels": ("o = Identity(z)", lambda y: y > 0),
    "sigmoid": ("o = Sigmoid(z)", lambda y: y > 0.5),
    "sigmoid times 255": ("s = Sigmoid(z) o = Mul(s, top)", lambda y: y > 127.5),
    "part of a softmax": ("s = Softmax<axis=1>(z) o = Slice(s, one, two, one)", lambda y: y > 0.5),
    "sigmoid by hand": ("n = Neg(z) e = Exp(n) d = Add(e, unit) o = Reciprocal(d)", lambda y: y > 0.5),
    "labels": ("a = ArgMax<axis=1>(z) o = Cast<to=1>(a)", lambda y: y == np.arange(3)[:, None, None]),
    "image": ("o = Tanh(z)", None),
}
FAULTS = {
    "none": "z = Identity(c)",
    "shift": "p = Pad(c, pads) z = Slice(p, zero, minus_one, three)",
    "swapped classes": "z = Gather<axis=1>(c, swapped)",
    "dead channel": "z = Mul(c, alive)",
    "offset": "z = Add(c, top)",
    "local": "g = Greater(x, bright) m = Neg(c) z = Where(g, m, c)",  # Only one file has such pixels.
    "lost activation": "z = Identity(c)",
}
INTEGERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "minus_one": [-1], "swapped": [1, 0, 2]}


def network(kind, fault, seed, is_last):
    random = np.random.default_rng(seed)
    ending = "o = Mul(z, tenth)" if fault == "lost activation" else KINDS[kind][0]
    layout = "y = Transpose<perm=[0,2,3,1]>(o)" if is_last else "y = Identity(o)"
    floats = {"top": 255, "unit": 1, "tenth": 0.1, "bright": 2, "alive": [[[1]], [[0]], [[1]]]}
    constants = {name: np.float32(value) for name, value in floats.items()}
    constants |= {name: np.int64(value) for name, value in INTEGERS.items()}
    weights = random.standard_normal([3, 1, 3, 3]).astype(np.float32)
    body = f"c = Conv<pads=[1,1,1,1]>(x, w) {FAULTS[fault]} {ending} {layout}"
    return parsed_model(body, "float[N,1,H,W] x", w=weights, pads=np.int64([0, 0, 0, 1, 0, 0, 0, 0]), **constants)


def files(seed):
    random = np.random.default_rng(seed)
    images = [random.uniform(-1, 1, [1, 1, *random.integers(2, 20, 2)]).astype(np.float32) for _ in range(3)]
    images[0] *= 0.01
    images[1][..., : images[1].shape[-1] // 2] = 3
    return images


def should_fail(kind, wrong, right, x, is_last):
    """This is the measure as its user would compute it."""
    ours, theirs = (np.moveaxis(run(model, x), -1 if is_last else 1, 1) for model in (wrong, right))
    masks = KINDS[kind][1]
    if ours.shape != theirs.shape:
        return True
    if masks is None:
        return np.square(ours - theirs).mean() > 4e-4  # That is 40 dB below a peak of 2.
    both, total = (masks(ours) & masks(theirs)).sum((0, 2, 3)), (masks(ours) * 1 + masks(theirs)).sum((0, 2, 3))
    return bool((2 * both < 0.98 * total).any())


@pytest.mark.parametrize("seed", sampled(range(8), 1))
@pytest.mark.parametrize("kind", KINDS)
def test_no_planted_fault_passes_in_any_order_of_the_files(kind, seed):
    minimum, data = {"dice": 0.98} if KINDS[kind][1] else {"psnr": 40}, files(seed)
    seen = 0
    for number, fault in enumerate(FAULTS):
        is_last = (seed + number) % 2
        wrong, right = (network(kind, name, seed, is_last) for name in (fault, "none"))
        verdicts = {
            check(wrong, right, data=list(order), minimum=minimum).passed for order in itertools.permutations(data)
        }
        assert len(verdicts) == 1, fault
        if any(should_fail(kind, wrong, right, x, is_last) for x in data):
            assert verdicts == {False}, fault
            seen += 1
        assert verdicts == {True} or fault != "none"
    assert seen >= 4


@pytest.mark.parametrize("seed", sampled(range(6), 2))
def test_a_late_fault_in_a_recording_or_a_volume(seed, tmp_path):
    soundfile, nibabel = map(pytest.importorskip, ("soundfile", "nibabel"))
    random = np.random.default_rng(seed)
    values = random.uniform(-0.3, 0.3, 16 * 16 * random.integers(3, 30))
    values[random.integers(len(values) // 2, len(values))] = values[-1] = 0.9
    soundfile.write(tmp_path / "a.wav", values[random.integers(200) :], 16000)
    nibabel.save(nibabel.Nifti1Image(np.moveaxis(values.reshape(-1, 16, 16), 0, -1), np.eye(4)), tmp_path / "a.nii")
    for shape, name, minimum in (("1,256", "a.wav", {"snr": 60}), ("1,16,16,1", "a.nii", {"psnr": 60})):
        right, wrong = (parsed_model("y = Min(x, c)", f"float[{shape}] x", c=np.float32(top)) for top in (9, 0.5))
        for gate in (minimum, None):
            assert [check(own, right, data=tmp_path / name, minimum=gate).passed for own in (right, wrong)] == [1, 0]


def test_one_flag_names_the_reading():
    wrong, right = (network("logits of classes", fault, 0, False) for fault in ("offset", "none"))
    report = check(wrong, right, data=files(0), minimum={"dice": 0.98})
    assert not report.passed and "each must hold: --reading" in " ".join(report.notes)
    assert check(wrong, right, data=files(0), minimum={"dice": 0.98}, reading="scores").passed
    assert not check(wrong, right, data=files(0), minimum={"dice": 0.98}, reading={"y": "logits"}).passed
    for reading, cause in (("masks", "takes labels"), ("scores:7", "needs an axis"), ("values", "suits no output")):
        with pytest.raises(CtpadError, match=cause):
            check(right, right, data=files(0), minimum={"dice": 0.98}, reading=reading)


def test_a_bundle_keeps_what_the_ops_showed(tmp_path):
    wrong, right = (network("softmax", fault, 0, True) for fault in ("offset", "none"))
    check(right, right, data=files(0), save_reference=tmp_path / "r.npz")
    (note,) = check(wrong, tmp_path / "r.npz", minimum={"dice": 0.98}).notes
    assert note.endswith("the largest along axis 3 wins")


def test_an_outlier_does_not_raise_the_peak_of_psnr():
    x = np.random.default_rng(0).random([1, 1, 30, 30], np.float32)
    x[..., 0, 0] = 1000
    right, wrong = (parsed_model("y = Add(x, c)", "float[1,1,H,W] x", c=np.float32(shift)) for shift in (0, 0.1))
    assert check(wrong, right, data=x).files[0].measures["psnr"] == pytest.approx(20, abs=0.01)
    assert check(wrong, right, data=x, reading="values:10").files[0].measures["psnr"] == pytest.approx(40, abs=0.01)


def test_dice_is_not_advised_for_distances():
    weights = np.random.default_rng(0).standard_normal([8, 1, 1, 1]).astype(np.float32)
    right, wrong = (parsed_model("y = Conv(x, w)", "float[N,1,H,W] x", w=weights * gain) for gain in (1, 1.01))
    advice = " ".join(check(wrong, right, data=files(0)).findings())
    assert "psnr=VALUE" in advice and "dice" not in advice


def test_raw_pixels_are_tried_before_a_constant_is_given_up_on():
    def segmenter(op):
        return parsed_model(f"a = Sub(x, c) b = {op}(a) y = Sigmoid(b)", "float[1,64] x", c=np.float32(128))

    assert check(segmenter("Identity"), segmenter("Identity"), minimum={"dice": 0.98}).passed
    clipped = parsed_model(
        "a = Sub(x, c) b = Min(a, d) y = Sigmoid(b)", "float[1,64] x", c=np.float32(128), d=np.float32(-1)
    )
    assert not check(clipped, segmenter("Identity"), minimum={"dice": 0.98}).passed


def test_sizes_that_the_reference_lacks_are_not_passed_in_silence():
    free, fixed = (parsed_model("y = Relu(x)", f"float[1,2,{sizes}] x") for sizes in ("H,W", "8,8"))
    with pytest.raises(CtpadError, match="--shape x=1,2,8,8"):
        check(free, fixed)
    assert check(free, fixed, shapes={"x": [1, 2, 8, 8]}).passed


def test_reports_and_bundles_hold_no_folder(cli, tmp_path):
    private = tmp_path / "private"
    for name in ("one/a.npy", "two/a.npy"):
        (private / name).parent.mkdir(parents=True)
        np.save(private / name, files(0)[2])
    onnx.save(network("sigmoid", "none", 0, False), private / "m.onnx")
    outputs = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html", "--save-reference", tmp_path / "r.npz"]
    for data in ([private], [private / "*" / "a.npy"], [private / "one" / "a.npy", private / "two" / "a.npy"]):
        assert cli("check", private / "m.onnx", private / "m.onnx", "--data", *data, *outputs).code == 0
        report = json.loads((tmp_path / "r.json").read_text())
        assert sorted(item["file"] for item in report["after"]["files"]) == ["one/a.npy", "two/a.npy"]
        manifest = str(np.load(tmp_path / "r.npz")["manifest"])
        assert "private" not in manifest + json.dumps(report) + (tmp_path / "r.html").read_text()


def test_a_model_for_the_cpu_gets_no_word_of_a_gpu(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(fix(network("sigmoid", "none", 0, False), target="cpu"), "m.onnx")
    text = cli("check", "m.onnx", "m.onnx", "--html", "r.html").out + Path("r.html").read_text()
    assert "passes" in text and not any(word in text.split("<img")[0] for word in ("GPU", "CUDA", "copies"))


@pytest.mark.parametrize("gain", [1, 1.00001, 1.5])
def test_comparing_takes_at_most_twice_the_output(gain, tmp_path, monkeypatch):
    """NumPy's memory is traced, and onnxruntime's is not. So the input, and a perturbed one, count too."""
    monkeypatch.setattr("tf2onnx_ctpad.validate.check.tally.Tally.diagnosis", lambda self: None)
    weights = np.float32([9, -9, 3, 1e-3, 5, -5, 7, -7]).reshape(8, 1, 1, 1)
    right, ours = (
        parsed_model("c = Conv(x, w) y = Sigmoid(c)", "float[1,1,H,W] x", w=weights * own) for own in (1, gain)
    )
    x = np.random.default_rng(0).uniform(-1, 1, [1, 1, 700, 700]).astype(np.float32)
    tracemalloc.start()
    check(ours, right, data=x, html=tmp_path / "r.html", save_reference=tmp_path / "r.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (2 + 2) * 8 * x.nbytes  # The first two are the runs' own outputs.


def head(ending, weights, bias):
    constants = {"w": np.float32(weights).reshape(-1, 1, 1, 1), "b": np.float32(bias)}
    return parsed_model(f"z = Conv(x, w, b) {ending}", "float[N,1,H,W] x", **constants)


CELLS = np.float32(np.random.default_rng(0).random([1, 1, 16, 16]) > 0.7) * 0.8 + np.float32(0.1)
SIGMOID, SOFTMAX = "y = Sigmoid(z)", "y = Softmax<axis=1>(z)"


@pytest.mark.parametrize(
    "right, wrong",
    [
        (SIGMOID, "y = Identity(z)"),
        (SIGMOID, "y = Relu(z)"),
        (SOFTMAX, "y = Identity(z)"),
        (SOFTMAX, "s = Softmax<axis=1>(z) y = Softmax<axis=1>(s)"),
        (SOFTMAX, "y = LogSoftmax<axis=1>(z)"),
        ("y = LogSoftmax<axis=1>(z)", SOFTMAX),
    ],
)
def test_a_confident_model_with_another_activation_fails_though_its_mask_is_the_same(right, wrong):
    reference, model = (head(ending, [20, -20], [-10, 10]) for ending in (right, wrong))
    report = check(model, reference, data=CELLS, minimum={"dice": 0.98})
    assert not report.passed
    assert "activation" in report.after.differences[0].problem
    assert "--min" not in str(check(model, reference, data=CELLS))
    assert check(head(right, [20.2, -20], [-10, 10.1]), reference, data=CELLS, minimum={"dice": 0.98}).passed


@pytest.mark.parametrize("gate", [{"minimum": {"psnr": 40}}, {"atol": 0.01}])
def test_no_loose_gate_passes_an_empty_mask(gate):
    with pytest.raises(CtpadError, match="nothing was tested"):
        check(head(SIGMOID, [0], [-5]), head(SIGMOID, [10], [-5]), data=CELLS / 16, **gate)


def test_one_file_on_which_a_tagger_finds_nothing_is_no_test():
    tagger = head("g = GlobalAveragePool(z) f = Flatten(g) y = Sigmoid(f)", [1, 2], [-9, -9])
    with pytest.raises(CtpadError, match="no foreground"):
        check(tagger, tagger, data=CELLS, minimum={"dice": 0.98})
    assert check(tagger, tagger, data=CELLS * 20, minimum={"dice": 0.98}).passed
