"""`--data` with pictures, sounds and volumes. What the model was fed is read from a saved bundle."""

import struct
import sys
import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from lab.cases.onnx_layers import make_model

Image, nibabel, soundfile, tifffile = map(pytest.importorskip, ("PIL.Image", "nibabel", "soundfile", "tifffile"))
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
SAMPLES = np.random.default_rng(1).integers(-30000, 30000, (50, 2), np.int16)


@pytest.fixture
def fed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(shape, file, *flags, dtype=TensorProto.FLOAT):
        onnx.save(
            make_model([helper.make_node("Identity", ["x"], ["y"])], {"x": shape}, {"y": len(shape)}, {}, dtype=dtype),
            "m.onnx",
        )
        result = cli("check", "m.onnx", "m.onnx", "--data", file, "--save-reference", "r.npz", *flags)
        return (np.load("r.npz")["trial0_input0"], result.out) if result.code == 0 else (result.code, result.err)

    return run


@pytest.mark.parametrize("name", ["a=b.png", "é.TIF"])
def test_pictures(fed, name):
    Image.fromarray(PIXELS).save(name)
    x, said = fed(["n", "h", "w", 3], name)
    np.testing.assert_allclose(x[0], PIXELS / 255, atol=1e-6)
    assert "scaled from 0 to 255 onto 0 to 1" in said
    np.testing.assert_allclose(
        fed([1, 3, 6, 8], name, "--range", "-1,1")[0][0], PIXELS.transpose(2, 0, 1) / 127.5 - 1, atol=1e-6
    )
    assert np.array_equal(fed([1, 6, 8, 3], name, dtype=TensorProto.UINT8)[0][0], PIXELS)
    x, said = fed([1, 3, 4, 1], name)
    halved = PIXELS.reshape(3, 2, 4, 2, 3).mean((1, 3)) @ [0.299, 0.587, 0.114] / 255
    np.testing.assert_allclose(x[0, ..., 0], halved, atol=1e-5)
    assert "made grey" in said and "from 6 x 8 to 3 x 4" in said


def test_a_photo_is_turned_upright_and_16_bits_are_kept(fed):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save("photo.jpg", exif=exif)
    assert fed(["n", "h", "w", 3], "x=photo.jpg")[0].shape == (1, 8, 6, 3)
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 200).save("deep.png")
    np.testing.assert_allclose(fed([1, 6, 8, 1], "deep.png")[0][0, ..., 0], PIXELS[..., 0] * 200.0 / 65535, atol=1e-6)


def test_sounds(fed):
    soundfile.write("a.wav", SAMPLES, 16000)
    np.testing.assert_allclose(fed([1, 2, "t"], "a.wav")[0][0], SAMPLES.T / 32768)
    x, said = fed(["n", 60], "a.wav")
    np.testing.assert_allclose(x[0], np.pad(SAMPLES.mean(1) / 32768, (0, 10)), atol=1e-6)
    assert "16000 Hz" in said and "padded with silence" in said and "averaged" in said
    np.testing.assert_allclose(fed(["t", 2], "a.wav")[0], SAMPLES / 32768)
    np.testing.assert_allclose(fed(["t", 1], "a.wav")[0][:, 0], SAMPLES.mean(1) / 32768, atol=1e-6)


@pytest.mark.parametrize(
    "dtype, stored, options",
    [
        ("u2", "CYX", {"photometric": "rgb", "planarconfig": "separate"}),
        (">f4", "YX", {"byteorder": ">", "compression": "zlib"}),
        ("f4", "YX", {"compression": "lzw", "predictor": True}),
        ("f8", "YX", {}),
        ("f2", "YX", {}),
        ("u1", "YXC", {"photometric": "minisblack", "planarconfig": "contig", "channels": 4}),
        ("u2", "YXC", {"photometric": "minisblack", "planarconfig": "contig", "channels": 5}),
        ("u2", "CYX", {"ome": True, "metadata": {"axes": "CYX"}, "photometric": "minisblack"}),
        ("u1", "CYX", {"imagej": True, "metadata": {"axes": "CYX"}, "channels": 2}),
        ("u2", "ZCYX", {"imagej": True, "metadata": {"axes": "ZCYX"}, "channels": 2}),
        ("u2", "CZYX", {"ome": True, "metadata": {"axes": "CZYX"}, "channels": 2}),
        ("u2", "ZYX", {}),
        ("u2", "CYX", {"channels": 2}),
        ("u2", "YXC", {"channels": 5}),
        ("u2", "CYX", {"channels": 31}),
        ("u2", "YXC", {"channels": 31}),
        ("u2", "ZYX", {"imagej": True}),
        ("u1", "YX", {"imagej": True, "colormap": np.outer([0, 256, 0], range(256)).astype("u2")}),
        ("u2", "ZYXC", {"channels": 2}),
    ],
)
def test_a_tiff_is_read_by_its_own_axes(fed, dtype, stored, options):
    sizes = {"Z": 7, "Y": 9, "X": 8, "C": options.pop("channels", 3)}
    order = [letter for letter in sizes if letter in stored]
    top = 1 if "f" in dtype else np.iinfo(dtype).max
    values = np.random.default_rng(0).uniform(0, top, [sizes[letter] for letter in order]).astype(dtype)
    values.flat[:2] = 0, top
    tifffile.imwrite("a.tif", values.transpose([order.index(letter) for letter in stored]), **options)
    expected = values[None] if "C" in stored else values[None, ..., None]
    np.testing.assert_allclose(
        fed([1, *"dhw"[5 - expected.ndim :], expected.shape[-1]], "a.tif")[0], expected / top, atol=1e-6
    )


def test_stacks_that_do_not_state_their_axes(fed):
    stack = np.random.default_rng(0).integers(0, 256, [5, 20, 24], np.uint8)
    with tifffile.TiffWriter("pages.tif") as file:
        for page in stack:
            file.write(page)
    np.testing.assert_allclose(fed([1, *"dhw", 1], "pages.tif")[0], stack[None, ..., None] / 255, atol=1e-6)
    tifffile.imwrite("bands.tif", np.moveaxis(stack, 0, -1))
    np.testing.assert_allclose(fed([1, *"hw", 1], "bands.tif")[0][0, ..., 0], stack.mean(0) / 255, atol=1e-6)
    assert fed([1, *"hw", 3], "bands.tif")[0] == 2


@pytest.mark.parametrize("mode, orientation", [("P", 1), ("1", 1), ("CMYK", 1), *(("RGB", n) for n in range(2, 9))])
def test_a_tiff_looks_as_it_does_in_a_viewer(fed, mode, orientation):
    picture = Image.fromarray(PIXELS).convert(mode)
    picture.save("a.tif", compression="tiff_lzw", tiffinfo={0x0112: orientation})
    picture.getexif()[0x0112] = orientation
    seen = np.asarray(pytest.importorskip("PIL.ImageOps").exif_transpose(picture).convert("RGB"))
    np.testing.assert_allclose(fed([1, "h", "w", 3], "a.tif")[0][0], seen / 255, atol=4e-3)


@pytest.mark.parametrize("name", ["head.nii", "head.nii.gz"])
def test_volumes(fed, name):
    volume = np.arange(-60, 60, dtype=np.int16).reshape(4, 5, 6)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), name)
    np.testing.assert_allclose(fed([1, "d", "h", "w", 1], name)[0][0, ..., 0], (volume + 60) / 119, atol=1e-6)
    x, said = fed([1, 4, 5, 1], name)
    np.testing.assert_allclose(x[0, ..., 0], (volume[..., 3] + 60) / 119, atol=1e-6)
    assert "slice 3" in said


def test_bad_media(fed, tmp_path, monkeypatch):
    Image.fromarray(PIXELS).save("a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", 12_000, 12_000) + content[24:29]
    (tmp_path / "huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    (tmp_path / "cut.png").write_bytes(content[:60])
    for shape, file, text in [
        ([1, 6, 8, 3], "huge.png", "too large"),
        ([1, 6, 8, 3], "cut.png", "damaged"),
        ([1, 6, 8, 9], "a.png", "does not suit"),
    ]:
        code, message = fed(shape, file)
        assert code == 2 and text in message
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert "pip install pillow" in fed([1, 6, 8, 3], "a.png")[1]
