"""`--normalize`, and its record in a model. Expected values are NumPy's."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.cases.onnx_layers import random_array
from support import ops, parsed_model
from tf2onnx_ctpad import CtpadError, check, fix
from tf2onnx_ctpad.data import statistics

tifffile = pytest.importorskip("tifffile")
VOLUME = np.random.default_rng(0).integers(0, 4096, (3, 20, 24), np.uint16) // np.uint16([[[1]], [[2]], [[9]]])
MODEL = parsed_model("y = Conv(x, w)", "float[N,C,H,W] x", w=random_array([2, 1, 1, 1]))
LOW, HIGH = np.percentile(VOLUME, [1, 99.8])
EXPECTED = {
    "none": VOLUME,
    "unit": VOLUME / 65535,
    "zscore": (VOLUME - VOLUME.mean()) / VOLUME.std(),
    "percentile:1,99.8": (VOLUME - LOW) / (HIGH - LOW),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("a.tif", VOLUME, imagej=True, metadata={"axes": "ZYX"})


def fed(model, **options):
    check(model, MODEL, save_reference="r.npz", **options)
    bundle = np.load("r.npz")
    return np.concatenate([bundle[key].ravel() for key in bundle if "_input" in key])


@pytest.mark.parametrize("how", EXPECTED)
def test_the_statistics_are_the_whole_files_whether_given_or_recorded(how):
    recorded = fix(MODEL, normalize=how)
    for values in (
        fed(MODEL, data="a.tif", normalize={"x": how}),
        fed(recorded, data="a.tif"),
        fed(fix(recorded, fold=True, target="cpu"), data=VOLUME[:, None]),
    ):
        np.testing.assert_allclose(values, EXPECTED[how].ravel(), rtol=1e-6, atol=1e-6)


def test_a_flag_overrides_the_record():
    recorded = fix(MODEL, normalize="zscore")
    assert np.array_equal(fed(recorded, data="a.tif", normalize="none"), VOLUME.ravel())
    np.testing.assert_allclose(fed(recorded, data="a.tif", ranges={"x": (0, 65535)}), VOLUME.ravel())


def test_generated_inputs_and_float16_follow_the_record(cli):
    recorded = fix(MODEL, normalize="zscore")
    values = fed(recorded)
    assert abs(values.mean()) < 1e-3 and abs(values.std() - 1) < 1e-3
    assert "Cast" in ops(fix(recorded, float16=True))
    with pytest.raises(CtpadError, match="must know how large"):
        fix(MODEL, float16=True, normalize="none")
    loud = parsed_model("y = Conv(x, w)", "float[1,1,H,W] x", w=np.full([1, 1, 1, 1], 3, np.float32))
    onnx.save(loud, "m.onnx")
    for how, count in (("unit", 1), ("none", 0)):
        result = cli("fix", "m.onnx", "-o", "h.onnx", "--float16", "--data", "a.tif", "--normalize", how)
        assert f"{count} node(s) compute in float16" in result.out


def test_the_record_has_a_version_and_is_never_guessed_at():
    recorded = fix(MODEL, normalize="percentile:1,99.8")
    (entry,) = recorded.metadata_props
    assert (entry.key, json.loads(entry.value)) == (
        "tf2onnx_ctpad.normalize",
        {"version": 1, "inputs": {"x": "percentile:1,99.8"}},
    )
    for text, cause in (('{"version": 2}', "upgrade"), ('{"version": 1, "inputs": {"x": "log"}}', "damaged")):
        entry.value = text
        with pytest.raises(CtpadError, match=cause):
            check(recorded, MODEL, data="a.tif")
        assert check(fix(recorded, normalize="unit"), MODEL, data="a.tif").passed


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--normalize", "percentile:99,1"], "takes none, unit"),
        (["--normalize", "image=unit"], "not an input"),
        (["--normalize", "unit", "--range", "0,1"], "not both"),
        (["--normalize", "unit", "--data", "floats.tif"], "needs a type with a range"),
    ],
)
def test_bad_flags(flags, cause, refused):
    onnx.save(MODEL, "m.onnx")
    tifffile.imwrite("floats.tif", VOLUME[0].astype(np.float32))
    assert cause in refused("check", "m.onnx", "m.onnx", "--data", "a.tif", *flags)
    assert not list(Path().glob("*.npz"))


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_in_blocks_are_numpys(seed):
    random = np.random.default_rng(seed)
    values = (random.standard_normal(random.integers(1, 5000)) * 10.0 ** random.integers(-9, 9)).astype(np.float32)
    levels = [0, 100, *random.uniform(0, 100, 3)]
    found = statistics.percentiles(lambda: iter(np.array_split(np.append(values, np.float32("nan")), 7)), levels)
    np.testing.assert_allclose(found, np.percentile(values.astype(float), levels), rtol=1e-9)
