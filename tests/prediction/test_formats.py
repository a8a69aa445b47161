"""`predict` from files to files. Expected values are those of plain onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.cases.onnx_layers import random_array
from support import assert_close, parsed_model, run
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.data import mapped, writing

Image, nibabel, soundfile, tifffile = map(pytest.importorskip, ("PIL.Image", "nibabel", "soundfile", "tifffile"))
PIXELS = np.random.default_rng(0).integers(0, 4096, (5, 44, 37), np.uint16)
UNIT = ("--normalize", "percentile:0,100", "--tile", 20)


def layer(rank=2, outputs=1, ending="y = Sigmoid(a)", stride=1, pad=1, channels=1):
    body = f"a = Conv<pads={[pad] * 2 * rank}, strides={[stride] * rank}>(x, w) {ending}"
    weights = random_array([outputs, channels, *[3] * rank])
    return parsed_model(body, f"float[N,{channels},{','.join('DHW'[-rank:])}] x", w=weights)


def scaled(values):
    return np.float32((values - values.min()) / np.ptp(values))


@pytest.fixture(params=["in memory", "mapped"])
def predict(cli, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if request.param == "mapped":
        monkeypatch.setattr(mapped, "MOST_IN_MEMORY", 0)
        monkeypatch.setattr(mapped, "_BLOCK_ELEMENTS", 100)
        monkeypatch.setattr(writing, "_LARGEST_UNTILED", 16)
        monkeypatch.setattr(writing, "_TILE", 16)

    def call(model, *arguments, code=0):
        onnx.save(model, "m.onnx")
        result = cli("predict", "m.onnx", *arguments)
        assert result.code == code, result.err
        return result.out + result.err

    return call


@pytest.mark.parametrize(
    "options",
    [{}, {"tile": (16, 16), "compression": "zlib"}, {"rowsperstrip": 3, "compression": "lzw", "byteorder": ">"}],
)
def test_a_tiff_keeps_its_pixel_size(predict, options):
    tifffile.imwrite("a.tif", PIXELS[0], resolution=(400, 500), resolutionunit="CENTIMETER", **options)
    model = layer(outputs=3, stride=2)
    assert "equal one whole run" in predict(model, "a.tif", "-o", "b.tif", *UNIT)
    with tifffile.TiffFile("b.tif") as file:
        assert_close(np.moveaxis(file.asarray(), -1, 0), run(model, scaled(PIXELS[:1])[None])[0])
        assert file.pages[0].get_resolution() == (200, 250)
        assert file.pages[0].resolutionunit == 3


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_a_stack_keeps_its_voxel_size(predict, rank, flavour):
    sizes = (
        {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2.0}
        if flavour == "ome"
        else {"spacing": 2, "unit": "um"}
    )
    tifffile.imwrite("a.tif", PIXELS, resolution=(4, 4), metadata={"axes": "ZYX", **sizes}, **{flavour: True})
    model = layer(rank)
    predict(model, "a.tif", "-o", "b.tif", "--labels", *UNIT)
    expected = run(model, scaled(PIXELS)[:, None] if rank == 2 else scaled(PIXELS)[None, None]).reshape(PIXELS.shape)
    with tifffile.TiffFile("b.tif") as file:
        assert (file.series[0].axes, file.series[0].dtype) == ("ZYX", np.uint8)
        np.testing.assert_array_equal(file.asarray(), expected > 0.5)
        if flavour == "ome":
            assert 'PhysicalSizeZ="2.0"' in file.ome_metadata
            assert 'PhysicalSizeX="0.25"' in file.ome_metadata
        else:
            assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (2, "um")
            assert file.pages[0].get_resolution() == (4, 4)


def test_a_geotiff_keeps_its_place(predict):
    tags = [
        (33550, "d", 3, (10, 10, 0), True),
        (33922, "d", 6, (0, 0, 0, 5000, 9000, 0), True),
        (34737, "s", 0, "WGS 84|", True),
    ]
    tifffile.imwrite("a.tif", PIXELS[0], extratags=tags)
    predict(layer(pad=0), "a.tif", "-o", "b.tif", *UNIT)
    with tifffile.TiffFile("b.tif") as file:
        values = [file.pages[0].tags.valueof(code) for code, *_ in tags]
    assert values == [(10, 10, 0), (-1, -1, 0, 5000, 9000, 0), "WGS 84|"]


@pytest.mark.parametrize("rank, name", [(2, "b.nii"), (3, "b.nii.gz")])
def test_a_nifti_keeps_its_affine(predict, rank, name):
    affine = np.array([[0, -2, 0, 30], [1.5, 0, 0, -7], [0, 0, 3, 11], [0, 0, 0, 1]])
    volume = np.int16(PIXELS.T[:36])
    nibabel.save(nibabel.Nifti1Image(volume, affine), "a.nii.gz")
    x = np.moveaxis(scaled(volume), 2, 0)[:, None] if rank == 2 else scaled(volume)[None, None]
    model = layer(rank, 3, "y = Softmax<axis=1>(a)")
    predict(model, "a.nii.gz", "-o", name, "--labels", *UNIT)
    expected = run(model, x).argmax(1)
    np.testing.assert_array_equal(nibabel.load(name).dataobj, np.moveaxis(expected, 0, 2) if rank == 2 else expected[0])
    np.testing.assert_allclose(nibabel.load(name).affine, affine)
    predict(layer(rank, 2, stride=2), "a.nii.gz", "-o", name, *UNIT)
    halved = nibabel.load(name)
    assert halved.shape == (18, 22, 5 if rank == 2 else 3, 2)
    np.testing.assert_allclose(halved.affine @ [0, 0, 0, 1], affine @ [0.5, 0.5, 0.5 * (rank == 3), 1])


def test_a_sound_keeps_its_sample_rate(predict):
    samples = random_array([999]) / 4
    soundfile.write("a.wav", samples, 8000, "FLOAT")
    model = parsed_model(
        "y = ConvTranspose<strides=[2], pads=[1,1]>(x, w)", "float[N,1,T] x", w=random_array([1, 1, 4])
    )
    predict(model, "a.wav", "-o", "b.wav", "--tile", 100)
    values, rate = soundfile.read("b.wav", dtype="float32")
    assert rate == 16000
    assert_close(values, run(model, samples[None, None])[0, 0])
    np.save("a.npy", samples[None, None])
    assert "--sample-rate" in predict(model, "a.npy", "-o", "c.wav", code=2)
    predict(model, "a.npy", "-o", "c.wav", "--sample-rate", 22050)
    assert soundfile.info("c.wav").samplerate == 22050


def test_an_array_stays_in_the_models_layout(predict):
    np.save("a.npy", x := random_array([2, 1, 30, 41]))
    predict(layer(outputs=3), "a.npy", "-o", "b.npy", "--tile", 16)
    assert_close(np.load("b.npy"), run(layer(outputs=3), x))


def test_a_folder_gives_a_folder(predict):
    Path("in/sub").mkdir(parents=True)
    pixels = np.uint8(PIXELS // 16)
    Image.fromarray(pixels[0]).save("in/a.png", dpi=(254, 254))
    Image.fromarray(pixels[1, :30]).save("in/sub/b.bmp")
    Path("in/notes.txt").write_text("two cells")
    model = fix(layer(), normalize="unit")
    assert "1 file(s) were passed over" in predict(model, "in", "-o", "out", "--labels")
    for name, own in (("a", pixels[0]), ("sub/b", pixels[1, :30])):
        np.testing.assert_array_equal(
            Image.open(f"out/{name}.png"), run(model, np.float32(own / 255)[None, None])[0, 0] > 0.5
        )
    assert Image.open("out/a.png").info["dpi"] == (254, 254)
    assert "0 to 1 put onto 0 to 255" in predict(model, "in/a.png", "-o", "b.png")
    np.testing.assert_allclose(
        Image.open("b.png"), run(model, np.float32(pixels[:1] / 255)[None])[0, 0] * 255, atol=0.501
    )


def test_each_output_gets_a_file(predict):
    model = layer(ending="y = Sigmoid(a) z = Relu(a)")
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, None))
    tifffile.imwrite("a.tif", PIXELS[0])
    predict(model, "a.tif", "-o", "b.tif", "--labels", *UNIT)
    assert [tifffile.imread(f"b.{name}.tif").dtype for name in "yz"] == [np.uint8, np.float32]
    predict(model, "a.tif", "-o", "c.tif", "--outputs", "z", *UNIT)
    np.testing.assert_array_equal(tifffile.imread("c.tif"), tifffile.imread("b.z.tif"))


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["a.tif", "-o", "b.tif"], "--normalize unit"),
        (["a.tif", "-o", "a.tif", *UNIT], "also reads"),
        (["a.tif", "-o", ".", *UNIT], "also reads"),
        (["a.tif", "-o", "b.jpg", *UNIT], "must be a file that ends in"),
        (["a.tif", "-o", "b.png", *UNIT], "holds no floats"),
        (["a.tif", "-o", "b.wav", *UNIT], "one axis of samples"),
        (["a.tif", "-o", "b.tif", "--labels", *UNIT], "--reading"),
        (["a.tif", "-o", "b.tif", "--memory", "lots", *UNIT], "such as 500M"),
        (["a.tif", "-o", "b.tif", "--normalize", "unit", "--tile", 2], "needs 3 or more"),
    ],
)
def test_bad_input_writes_nothing(predict, arguments, cause):
    tifffile.imwrite("a.tif", PIXELS[0])
    assert cause in predict(layer(ending="y = Relu(a)"), *arguments, code=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.tif", "m.onnx"]
    np.testing.assert_array_equal(tifffile.imread("a.tif"), PIXELS[0])


def test_audit_and_fix_tell_the_receptive_field(cli, tmp_path):
    onnx.save(layer(stride=2), path := tmp_path / "m.onnx")
    height, _ = json.loads(cli("audit", path, "--quick", "--json").out)["receptive_field"]
    assert height == {"axis": "height", "grid": 2, "halo": [2, 0], "scales": {"y": 0.5}, "obstacle": None}
    assert "height and width can be cut into exact tiles: grid 2, halo 2 before" in cli("fix", path, "-o", path).out


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
@pytest.mark.parametrize("axes", ["TYX", "CYX", "TCYX", "ZCYX", "TZCYX"])
def test_time_depth_and_channels_stay_what_they_are(predict, flavour, axes):
    shape = [{"T": 4, "Z": 3, "C": 2}.get(letter, 18) for letter in axes]
    pixels = np.random.default_rng(0).integers(0, 4096, shape, np.uint16)
    timing = {"finterval": 2.5} if flavour == "imagej" else {"TimeIncrement": 2.5}
    tifffile.imwrite("a.tif", pixels, metadata={"axes": axes, **timing}, **{flavour: True})
    predict(layer(), "a.tif", "-o", "b.tif", *UNIT)
    with tifffile.TiffFile("b.tif") as file:
        assert (file.series[0].axes, getattr(file, f"is_{flavour}")) == (axes, True)
        assert_close(file.asarray(), run(layer(), scaled(pixels).reshape(-1, 1, 18, 18)).reshape(shape))
        assert ("2.5" in file.pages[0].description) == ("T" in axes)
        assert "spacing" not in file.pages[0].description


def test_voxel_sizes_in_mixed_units(predict):
    sizes = {f"PhysicalSize{key}": value for key, value in {"X": 50, "Y": 50, "Z": 0.5}.items()}
    units = {"PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "nm", "PhysicalSizeZUnit": "µm"}
    tifffile.imwrite("a.tif", PIXELS, ome=True, metadata={"axes": "ZYX", **sizes, **units})
    predict(layer(), "a.tif", "-o", "b.nii", *UNIT)
    np.testing.assert_allclose(nibabel.load("b.nii").header.get_zooms(), [5e-4, 5e-5, 5e-5], rtol=1e-6)


@pytest.mark.parametrize("shape", [(20, 30, 1), (20, 30, 1, 9), (20, 30, 2, 9)])
def test_a_nifti_keeps_its_axes(predict, shape):
    nibabel.save(nibabel.Nifti1Image(random_array(shape), np.eye(4)), "a.nii")
    predict(layer(), "a.nii", "-o", "b.nii", *UNIT)
    assert nibabel.load("b.nii").shape == shape


@pytest.mark.parametrize(
    "body, corner",
    [
        ("p = MaxPool<kernel_shape=[8,8], strides=[8,8]>(x) y = Resize(p, , eight)", 0),
        ("y = Slice(x, zeros, back, axes)", 0),
        ("y = Slice(x, tens, back, axes)", 10),
    ],
)
def test_the_affine_follows_what_the_model_cuts_off(predict, body, corner):
    numbers = {"zeros": [0, 0], "tens": [10, 10], "back": [-7, -7], "axes": [2, 3]}
    constants = {name: np.int64(value) for name, value in numbers.items()} | {"eight": np.float32([1, 1, 8, 8])}
    nibabel.save(nibabel.Nifti1Image(random_array([39, 39]), np.eye(4)), "a.nii")
    model = parsed_model(body, "float[N,1,H,W] x", **constants)
    assert "and the input 39 x 39" in predict(model, "a.nii", "-o", "b.nii", "--normalize", "none")
    assert nibabel.load("b.nii").affine[:2, 3].tolist() == [corner, corner]


def test_a_stereo_sound_stays_stereo(predict):
    soundfile.write("a.wav", samples := random_array([99, 2]) / 4, 8000, "FLOAT")
    predict(layer(1), "a.wav", "-o", "b.wav")
    assert_close(soundfile.read("b.wav", dtype="float32")[0], run(layer(1), samples.T[:, None].copy())[:, 0].T)


def test_what_is_done_to_the_values_is_said(predict):
    tifffile.imwrite("a.tif", np.where(PIXELS[0] < 99, np.nan, np.float32(PIXELS[0])))
    assert "no finite value set to its lowest" in predict(layer(), "a.tif", "-o", "b.tif", "--normalize", "none")


def test_an_output_that_is_left_out_is_no_obstacle(predict):
    model = layer(ending="y = Sigmoid(a) z = GlobalAveragePool(a)")
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, None))
    np.save("a.npy", x := random_array([1, 1, 30, 41]))
    predict(model, "a.npy", "-o", "b.npy", "--outputs", "y", "--tile", 16)
    assert_close(np.load("b.npy"), run(model, x))
