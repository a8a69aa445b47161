"""Tiles against one whole run of plain onnxruntime."""

import math
import re

import numpy as np
import onnx
import pytest

from lab.cases import local_networks
from lab.cases.onnx_layers import random_array
from support import assert_close, open_session, ops, parsed_model, run, sampled
from tf2onnx_ctpad import CtpadError, Runner, audit, fix, predict, session

SIZES = {1: 400, 2: 130, 3: 44}
W = random_array([2, 2, 3, 3]) / 3
CONV = "Conv<pads=[1,1,1,1]>"
UNET = (
    f"a = {CONV}(x, w) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) b = {CONV}(p, w) "
    "u = ConvTranspose<strides=[2,2], pads=[0,0,1,1]>(b, w) c = Concat<axis=1>(u, a) y = Conv(c, k)"
)


def unet(inputs="float[N,2,H,W] x"):
    return parsed_model(UNET, inputs, w=W, k=random_array([3, 4, 1, 1]))


def positive(shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32)


def whole(model, x):
    """Run at the first size from that of `x` up that onnxruntime takes along the last axis."""
    opened = open_session(model)
    for extra in range(80):
        try:
            return x, opened.run(None, {"x": x})[0]
        except Exception:
            x = positive([*x.shape[:2], *[max(x.shape[2:]) + 1] * (x.ndim - 2)], extra)
    pytest.skip("this network takes no size nearby")


@pytest.mark.parametrize("seed", sampled(range(600), 45))
def test_tiles_equal_the_whole_run(seed):
    rank = (1, 2, 1, 2, 3)[seed % 5]
    model = local_networks.draw(seed, rank)
    x, expected = whole(model, positive([1, 2, *[SIZES[rank] + seed % 7] * rank]))
    halos = [sum(axis.halo) for axis in audit(model).receptive_field]
    for tile in (max(halos) + SIZES[rank] // 4, SIZES[rank] - 9):
        try:
            result = predict(model, x, tile=tile, threads=1)["y"]
        except CtpadError as error:
            result = predict(
                model, x, tile=max(x.shape[2:]) if rank > 1 else int(re.search(r"needs (\d+)", str(error))[1])
            )["y"]
        np.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("seed", sampled(range(1000, 1400), 40))
def test_a_halo_covers_the_reach_of_a_change_and_no_smaller_one_does(seed):
    model = local_networks.draw(seed, 1)
    whole(model, positive([1, 2, 200]))
    (field,) = audit(model).receptive_field
    grid, (left, right), scale = field.grid, field.halo, field.scales["y"]
    start = (left // grid + 2) * grid
    stop = start + 4 * grid + 24 // grid * grid
    x, expected = whole(model, positive([1, 2, stop + right + 2 * grid + 24 // grid * grid]))
    if x.shape[-1] % grid:
        pytest.skip("the figures are for another length's remainder")
    core = slice(round(start * scale), round(stop * scale))

    def is_right_with(before, behind):
        tile = run(model, x[..., start - before : stop + behind])[..., round(before * scale) :][
            ..., : core.stop - core.start
        ]
        return tile.shape == expected[..., core].shape and np.array_equal(tile, expected[..., core])

    changed = x.copy()
    changed[..., : start - left] = changed[..., stop + right :] = 1e6
    np.testing.assert_array_equal(run(model, changed)[..., core], expected[..., core])
    x[..., : start - left + grid] *= 1e6  # What the outermost cell of a halo holds then outweighs all else.
    x[..., stop + right - grid :] *= 1e6
    expected = run(model, x)
    # A Resize repeats the edge of a tile, which can by chance be the value that lies beyond it.
    spare = grid * (1 + ("Resize" in ops(model)))
    assert left < spare or not is_right_with(left - spare, right)
    assert right < spare or not is_right_with(left, right - spare)


@pytest.mark.parametrize("shape", [(1, 2, 61, 47), (3, 2, 1, 40), (1, 2, 3, 3)])
@pytest.mark.parametrize("strategy", ["explicit", "crop", "subpixel", "grow", "kernel"])
@pytest.mark.filterwarnings("ignore:the kernel library")
def test_a_size_that_is_not_taken_is_reflected_and_cut_back(shape, strategy):
    x = random_array(shape)
    padded = np.pad(x, [(0, 0), (0, 0), *((0, size % 2) for size in shape[2:])], "reflect")
    expected = run(unet(), padded)[..., : shape[2], : shape[3]]
    assert_close(predict(fix(unet(), strategy=strategy, verify=False), x, tile=24)["y"], expected)


@pytest.fixture
def calls(monkeypatch):
    shapes, real = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, feed: shapes.append(feed["x"].shape) or real(self, feed))
    return shapes


def test_tiles_are_equal_and_waste_little(calls):
    predict(unet(), random_array([1, 2, 200, 120]), tile=64)
    (shape,) = set(calls)
    assert max(shape) <= 64
    assert len(calls) * math.prod(shape[2:]) <= 1.4 * 200 * 120


def test_memory_cuts_the_batch_first(calls):
    x = random_array([40, 2, 64, 64])
    assert_close(predict(unet(), x, memory="4M")["y"], run(unet(), x))
    assert len(calls) > 1
    assert {shape[2:] for shape in calls} == {(64, 64)}


def test_a_tile_that_is_too_small_is_refused_with_one_that_would_do():
    x = random_array([1, 2, 64, 64])
    with pytest.raises(CtpadError, match="too small") as caught:
        predict(unet(), x, tile=4)
    least = int(re.search(r"needs (\d+)", str(caught.value))[1])
    assert_close(predict(unet(), x, tile=least)["y"], run(unet(), x))
    with pytest.raises(CtpadError, match="too small"):
        predict(unet(), x, tile=least - 1)


SIZE = "s = Shape(a) h = Gather(s, two) f = Cast<to=1>(h)"
OBSTACLES = {
    "InstanceNormalization": "y = InstanceNormalization(a, g, g)",
    "GlobalAveragePool": "m = GlobalAveragePool(a) y = Mul(a, m)",
    "ReduceMean": "m = ReduceMean<axes=[2,3]>(a) y = Sub(a, m)",
    "Softmax": "y = Softmax<axis=2>(a)",
    "CumSum": "y = CumSum(a, two)",
    "Div": f"{SIZE} y = Div(a, f)",
    "Add": f"{SIZE} r = Range(zero, f, one) c = Unsqueeze(r, ones) y = Add(a, c)",
    "MatMul": "t = Transpose<perm=[0,1,3,2]>(a) m = MatMul(a, t) y = MatMul(m, a)",
    "Slice": "y = Slice(a, last, far, twos, last)",
    "Pad": 'y = Pad<mode="wrap">(a, pads)',
    "Resize": 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, , scales)',
    "Trilu": "y = Trilu(a)",
    "RandomNormalLike": "r = RandomNormalLike<scale=1e-30>(a) y = Add(a, r)",
}
INTEGERS = {"two": 2, "ones": [1], "twos": [2], "last": [-1], "far": [-(2**62)], "pads": [0, 0, 1, 0, 0, 0, 1, 0]}
FLOATS = {"g": [1, 1], "zero": 0, "one": 1, "scales": [1, 1, 2, 2]}


def behind_a_layer(body, inputs="float[N,2,H,W] x"):
    constants = {name: np.int64(own) for name, own in INTEGERS.items()} | {
        name: np.float32(own) for name, own in FLOATS.items()
    }
    return parsed_model(f"a = {CONV}(x, w) {body}", inputs, 19 if "wrap" in body else 17, w=W, **constants)


@pytest.mark.parametrize("op_type", OBSTACLES)
def test_an_obstacle_is_named_and_runs_whole(op_type):
    model, x = behind_a_layer(OBSTACLES[op_type]), random_array([1, 2, 40, 12])
    assert audit(model).receptive_field[0].obstacle.op == op_type
    assert_close(predict(model, x)["y"], run(model, x))
    for limit in ({"tile": 24}, {"memory": "2K"}):
        with pytest.raises(CtpadError, match=f"this {op_type} .*--blend"):
            predict(model, x, **limit)


HALVED = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)"
FOLLOWED = {
    "a mask of ones": f"s = Shape(a) o = ConstantOfShape<value=float[1] {{1}}>(s) m = {CONV}(o, w) y = Mul(a, m)",
    "a dense layer on rows": "t = Transpose<perm=[0,2,3,1]>(a) s = Shape(t) r = Reshape(t, rows) "
    "m = MatMul(r, square) y = Reshape(m, s)",
    "a resize to the skip's size": f'{HALVED} s = Shape(a) u = Resize<mode="cubic">(p, , , s) y = Add(a, u)',
    "symmetric padding": "h = Slice(a, ones, far, twos, last) t = Slice(a, last, minus_three, twos, last) "
    "c = Concat<axis=2>(h, a, t) y = Conv(c, w)",
    "pooling that rounds up": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)",
    "classes": "s = Softmax<axis=1>(a) m = ArgMax<axis=1, keepdims=0>(s) y = Cast<to=1>(m)",
    "an Einsum": 'y = Einsum<equation="nc...,cd->n...d">(a, square)',
    "SAME": 'y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(a, w)',
    "space to depth": "y = SpaceToDepth<blocksize=2>(a)",
    "every second": "y = Slice(a, ones, huge, twos, twos)",
}
INTEGERS |= {"rows": [-1, 2], "minus_three": [-3], "huge": [2**62]}
FLOATS |= {"square": [[1, 2], [3, 4]]}


@pytest.mark.parametrize("name", FOLLOWED)
def test_other_spellings_are_followed(name, calls):
    model, x = behind_a_layer(FOLLOWED[name]), random_array([2, 2, 50, 38])
    assert_close(predict(model, x, tile=24)["y"], run(model, x))
    assert len(calls) > 3


def test_blending_weighs_windows_by_a_gaussian():
    model, x = behind_a_layer(OBSTACLES["InstanceNormalization"]), random_array([1, 2, 32, 16])
    weights = np.exp(-0.5 * ((np.arange(16) - 7.5) / 2) ** 2)[:, None]
    total, sums = np.zeros(x.shape), np.zeros(x.shape)
    for start in (0, 8, 16):
        total[:, :, start : start + 16] += weights * run(model, x[:, :, start : start + 16])
        sums[:, :, start : start + 16] += weights
    assert_close(predict(model, x, tile=16, blend=True)["y"], np.float32(total / sums))


def test_a_fixed_size_takes_less_by_padding_and_more_only_by_blending():
    model, x = parsed_model("y = Relu(x)", "float[1,2,16,16] x"), random_array([3, 2, 45, 9])
    assert_close(predict(model, x[:, :, :11])["y"], x[:, :, :11].clip(0))
    with pytest.raises(CtpadError, match=r"fixed size 16.*--blend"):
        predict(model, x)
    assert_close(predict(model, x, blend=True)["y"], x.clip(0))
    with pytest.raises(CtpadError, match="the model expects"):
        predict(model, x[:, :1])


def test_several_inputs_and_outputs():
    model = parsed_model(
        f"m = Mul(x, hint) a = Add(m, gain) y = {CONV}(a, w) z = MaxPool<kernel_shape=[4,4], strides=[4,4]>(y) "
        "q = Neg(gain)",
        "float[N,2,H,W] x, float[N,1,H,W] hint, float gain",
        w=W,
    )
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in "zq")
    feed = {"x": random_array([1, 2, 51, 45]), "hint": random_array([1, 1, 51, 45]), "gain": np.array(2, np.float32)}
    result = predict(model, feed, tile=20)
    for name, expected in zip("yzq", open_session(model).run(None, feed), strict=True):
        assert_close(result[name], expected)


def test_statistics_are_those_of_the_whole_array_and_only_slices_are_read():
    class Sliced:
        shape, dtype = (1, 2, 60, 60), np.dtype(np.uint16)

        def __getitem__(self, block):
            return pixels[block]

    pixels = np.random.default_rng(0).integers(0, 4096, Sliced.shape, np.uint16) * (np.arange(60, dtype=np.uint16) > 30)
    low, high = np.percentile(pixels, [1, 99.8])
    expected = run(unet(), np.float32((pixels - low) / (high - low)))
    assert_close(predict(unet(), Sliced(), tile=32, normalize="percentile:1,99.8")["y"], expected)
    labels = predict(unet(), pixels, tile=32, normalize="percentile:1,99.8", labels=True)["y"]
    assert labels.dtype == np.uint8
    np.testing.assert_array_equal(labels, expected.argmax(1))


def test_runner_names_the_multiple_and_takes_threads():
    with pytest.raises(CtpadError, match="the width of 'x' is 15, and the model needs a multiple of 2, such as 16"):
        Runner(unet(), "cpu", threads=1).run(random_array([1, 2, 16, 15]))
    assert session(unet(), "cpu", threads=3).get_session_options().intra_op_num_threads == 3


@pytest.mark.parametrize("blend", [False, True])
def test_a_dask_array_gives_lazy_arrays(blend, calls):
    arrays = pytest.importorskip("dask.array")
    model, x = behind_a_layer(OBSTACLES["InstanceNormalization"]) if blend else unet(), random_array([2, 2, 51, 38])
    for labels in (False, True):
        options = {"tile": 24, "blend": blend, "labels": labels, "reading": "scores:1" if labels else None}
        calls.clear()
        lazy = predict(model, arrays.from_array(x, (1, 1, 13, 20)), **options)["y"]
        assert not calls
        np.testing.assert_allclose(lazy.compute(), predict(model, x, **options)["y"], atol=1e-5)


def test_a_zarr_volume_on_a_cluster_of_two_processes(tmp_path):
    arrays, distributed, zarr = map(pytest.importorskip, ("dask.array", "distributed", "zarr"))
    model, x = local_networks.draw(4, 3), positive([1, 2, 40, 40, 40])
    zarr.open(str(tmp_path / "in.zarr"), mode="w", shape=x.shape, chunks=(1, 2, 16, 16, 16), dtype=x.dtype)[:] = x
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1")
    with cluster, distributed.Client(cluster):
        lazy = predict(model, arrays.from_zarr(str(tmp_path / "in.zarr")), tile=30)["y"]
        assert lazy.npartitions > 4
        lazy.rechunk(16).to_zarr(str(tmp_path / "out.zarr"))
    assert_close(zarr.open(str(tmp_path / "out.zarr"), mode="r")[:], run(model, x))


def test_nodes_in_any_order():
    model, x = unet(), positive([1, 2, 60, 60])
    nodes = list(model.graph.node)
    model.graph.node.extend(reversed(nodes))
    del model.graph.node[: len(nodes)]
    assert_close(predict(model, x, tile=32)["y"], run(model, x))
    assert model.graph.node[0].output == ["y"]


@pytest.mark.parametrize(
    "body",
    [
        "z = ConstantOfShape<value=int64[1] {0}>(four) c = Concat<axis=0>(ones, z) r = Reshape(c, pairs) "
        "s = Slice(r, last, first, zero, last) t = Transpose(s) f = Reshape(t, last) p = Cast<to=7>(f) "
        'y = Pad<mode="reflect">(x, p)',
        "y = Resize<axes=[3,2]>(x, , scales)",
    ],
    ids=["PyTorch's pads", "a resize with axes"],
)
def test_other_spellings(body):
    numbers = {"four": [4], "ones": [1] * 4, "pairs": [-1, 2], "last": [-1], "first": [1 - 2**63], "zero": [0]}
    constants = {name: np.int64(value) for name, value in numbers.items()}
    model, x = parsed_model(body, opset=18, scales=np.float32([2, 0.5]), **constants), positive([1, 2, 41, 40])
    assert_close(predict(model, x, tile=16)["y"], run(model, x))


@pytest.mark.parametrize(
    "model, shape",
    [
        (parsed_model("y = MatMul(x, w)", "float[N,10] x", w=random_array([10, 3])), [4, 8]),
        (parsed_model(f"y = {CONV}(x, w)", "float[N,2,T,257] x", w=W), [1, 2, 9, 129]),
        (
            parsed_model(UNET.replace("y = Conv(c, k)", "y = Reshape(c, k)"), w=W, k=np.int64([0, 4, -1])),
            [1, 2, 20, 21],
        ),
    ],
    ids=["features", "frequency bins", "a flattened output"],
)
def test_padding_that_cannot_be_cut_back_is_refused(model, shape):
    with pytest.raises(CtpadError, match=f"is {shape[-1]} in the data"):
        predict(model, positive(shape))


def test_windows_need_all_pictures_at_one_size():
    model = parsed_model(
        "s = Shape(x) r = Resize(guide, , , s) y = Add(x, r)", "float[N,2,H,W] x, float[N,2,h,w] guide"
    )
    with pytest.raises(CtpadError, match="sizes differ"):
        predict(model, {"x": positive([1, 2, 64, 64]), "guide": positive([1, 2, 16, 16])}, tile=32, blend=True)
