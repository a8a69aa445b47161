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
imagecodecs = pytest.importorskip("imagecodecs")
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


def every_piece():
    bundle = np.load("r.npz")
    return np.stack([bundle[f"trial{number}_input0"] for number in range(sum("_input0" in key for key in bundle))])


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
    fed([1, *"hw", 1], "bands.tif")
    np.testing.assert_allclose(every_piece()[:, 0, ..., 0], stack / 255, atol=1e-6)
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
    _, said = fed([1, 4, 5, 1], name)
    np.testing.assert_allclose(every_piece()[:, 0, ..., 0], (np.moveaxis(volume, 2, 0) + 60) / 119, atol=1e-6)
    assert "each slice along axis 2" in said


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


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.aiff"])
def test_a_whole_recording_is_fed(fed, name):
    soundfile.write(name, SAMPLES[:, 0], 16000)
    fed([1, 16], name)
    np.testing.assert_allclose(every_piece().ravel(), np.pad(SAMPLES[:, 0] / 32768, (0, 14)), atol=1e-6)


@pytest.mark.parametrize("suffix", ["bmp", "webp", "ppm", "tga", "jp2", "jxl", "png"])
def test_other_picture_formats_in_a_subfolder(fed, suffix, tmp_path):
    path = tmp_path / "data" / "inner" / f"a.{suffix}"
    path.parent.mkdir(parents=True)
    if suffix == "jxl":
        path.write_bytes(imagecodecs.jpegxl_encode(PIXELS, lossless=True))
    else:
        Image.fromarray(PIXELS).save(path, lossless=True)
    x, said = fed([1, "h", "w", 3], "data")
    np.testing.assert_allclose(x[0], PIXELS / 255, atol=1e-6)
    assert f"inner/a.{suffix}" in said


def test_each_frame_and_each_point_in_time_is_fed(fed):
    frames = [Image.fromarray(PIXELS[..., index]) for index in range(3)]
    frames[0].save("a.png", save_all=True, append_images=frames[1:])
    fed([1, 6, 8, 1], "a.png")
    np.testing.assert_allclose(every_piece()[:, 0, ..., 0], np.moveaxis(PIXELS, -1, 0) / 255, atol=1e-6)
    film = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 8), np.uint8)
    tifffile.imwrite("film.tif", film, imagej=True, metadata={"axes": "TZYX"})
    for shape in ([1, 5, 6, 8, 1], [1, 6, 8, 1]):
        fed(shape, "film.tif")
        np.testing.assert_allclose(every_piece().ravel(), film.ravel() / 255, atol=1e-6)
    nibabel.save(nibabel.Nifti1Image(np.moveaxis(film, 0, -1), np.eye(4)), "film.nii")
    fed([1, 5, 6, 8, 1], "film.nii", "--normalize", "none")
    assert np.array_equal(every_piece().ravel(), film.ravel())


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_png_keeps_16_bits_of_colour(fed, channels, tmp_path):
    deep = np.random.default_rng(0).integers(0, 1024, (6, 8, channels), np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    colours = 1 if channels == 2 else 3
    assert np.array_equal(fed([1, 6, 8, colours], "a.png", "--normalize", "none")[0][0], deep[..., :colours])


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_a_ycbcr_tiff_is_fed_as_rgb(fed, compression):
    colours = np.repeat(np.repeat(PIXELS[:2, :2], 32, 0), 32, 1)
    if compression == "jpeg":
        tifffile.imwrite("a.tif", colours, compression="jpeg")
    else:
        stored = np.asarray(Image.fromarray(colours).convert("YCbCr"))
        tifffile.imwrite("a.tif", stored, photometric="ycbcr", subsampling=(1, 1), compression=compression)
    x = fed([1, "h", "w", 3], "a.tif")[0][0]
    np.testing.assert_allclose(x[8::32, 8::32], PIXELS[:2, :2] / 255, atol=0.02)


@pytest.mark.parametrize("dtype, no_data", [("f4", -3.4028234663852886e38), ("i2", -9999), ("f4", np.nan)])
def test_a_geotiffs_no_data_value_is_left_out_of_its_scale(fed, dtype, no_data):
    heights = (PIXELS[..., 0].astype(dtype) + 300).astype(dtype)
    valid, heights[0, 0] = heights.ravel()[1:].astype(float), no_data
    tifffile.imwrite("a.tif", heights, extratags=[(42113, "s", 0, repr(no_data), True)])
    np.testing.assert_allclose(
        fed([1, 6, 8, 1], "a.tif")[0].ravel()[1:], (valid - valid.min()) / np.ptp(valid), atol=1e-6
    )
    x = fed([1, 6, 8, 1], "a.tif", "--normalize", "zscore")[0].ravel()
    np.testing.assert_allclose(x, (np.append(valid.min(), valid) - valid.mean()) / valid.std(), atol=1e-5)


@pytest.mark.parametrize("name", ["dangling.png", "dangling", "scan.dcm", "cut.npy"])
def test_data_that_cannot_be_read_is_not_passed_over(fed, name, tmp_path):
    (tmp_path / "data").mkdir()
    Image.fromarray(PIXELS).save("data/a.png")
    if "dangling" in name:
        (tmp_path / "data" / name).symlink_to("gone")
    else:
        (tmp_path / "data" / name).write_bytes(b"\x93NUMPY\x01\x00\x08\x00{'descr'" if "npy" in name else b"other")
    code, message = fed([1, 6, 8, 3], "data")
    assert code == 2 and name in message


@pytest.mark.parametrize("name, options", [("a.tif", {"imagej": True}), ("a.ome.tif", {})])
def test_a_stack_that_is_labelled_as_channels_is_not_averaged(fed, name, options):
    stack = np.random.default_rng(2).integers(0, 256, (20, 6, 8), np.uint8)
    tifffile.imwrite(name, stack, **options)
    for shape in (["n", 1, 6, 8], ["n", 6, 8]):
        fed(shape, name)
        np.testing.assert_allclose(every_piece().reshape(stack.shape), stack / 255, atol=1e-6)


def test_a_volume_is_sliced_for_an_input_with_no_channels(fed):
    stack = np.random.default_rng(2).integers(0, 256, (5, 6, 8), np.uint8)
    tifffile.imwrite("a.tif", stack, photometric="minisblack")
    fed(["n", 6, 8], "a.tif")
    np.testing.assert_allclose(every_piece()[:, 0], stack / 255, atol=1e-6)


@pytest.mark.parametrize(
    "codec, values, top, options",
    [
        ("jpegls", PIXELS, 255, {}),
        ("jpeg2k", PIXELS.astype(np.uint16) * 16, 4095, {"bitspersample": 12}),
        ("jpeg8", PIXELS.astype(np.uint16) * 16, 4095, {"bitspersample": 12, "lossless": True}),
        ("jpegxr", np.tile(PIXELS, (3, 2, 1)), 255, {}),  # Old encoders take no smaller picture.
    ],
)
def test_what_only_imagecodecs_reads_has_its_own_depth(fed, tmp_path, codec, values, top, options):
    (tmp_path / "a.img").write_bytes(getattr(imagecodecs, f"{codec}_encode")(values, **options))
    np.testing.assert_allclose(fed([1, *values.shape], "a.img")[0][0], values / top, atol=1e-6)


def test_a_folder_is_searched_by_content_as_well_as_by_suffix(fed, tmp_path):
    (tmp_path / "d").mkdir()
    with (tmp_path / "d/a.lsm").open("wb") as stream:
        tifffile.imwrite(stream, PIXELS)
    (tmp_path / "d/b.hdr").write_bytes(imagecodecs.rgbe_encode(np.float32(PIXELS)))
    fed([1, 6, 8, 3], "d")
    assert len(every_piece()) == 2
    (tmp_path / "d/c.IMA").write_bytes(bytes(128) + b"DICM")
    assert fed([1, 6, 8, 3], "d")[0] == 2


def test_a_mask_page_is_no_picture(fed):
    with tifffile.TiffWriter("a.tif") as file:
        file.write(PIXELS, photometric="rgb", metadata=None)
        file.write(PIXELS[..., 0] > 99, subfiletype=4, photometric=4, metadata=None)
    fed([1, 6, 8, 3], "a.tif")
    assert len(every_piece()) == 1


@pytest.mark.parametrize("name", ["a.tif", "a.npy"])
def test_percentiles_fill_an_input_of_bytes(fed, name):
    deep = PIXELS.astype(np.uint16) * 16
    tifffile.imwrite("a.tif", deep)
    np.save("a.npy", deep[None])
    low, high = np.percentile(deep, [1, 99])
    x, _ = fed([1, 6, 8, 3], name, "--normalize", "percentile:1,99", dtype=TensorProto.INT8)
    np.testing.assert_allclose(x[0], ((deep - low) / (high - low)).clip(0, 1) * 255 - 128, atol=0.501)
