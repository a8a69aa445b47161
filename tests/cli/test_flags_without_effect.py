import numpy as np
import onnx
import pytest

from lab.cases.onnx_layers import layer_model, random_array
from tf2onnx_ctpad import CtpadWarning, check

MODEL = layer_model([1, 2, 3, 4], random_array([2, 2, 3, 3]), pads=[0, 0, 1, 1])
FIX, CHECK = "fix m.onnx -o out.onnx", "check m.onnx m.onnx"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.save("x.npy", random_array([1, 2, 3, 4]))
    check(MODEL, MODEL, save_reference="r.npz")


@pytest.mark.parametrize(
    "command, flag",
    [
        *((FIX, flag) for flag in ("--atol 0", "--rtol 0", "--seed 0", "--repeat 1", "--provider cpu", "--tf32")),
        *((FIX, flag) for flag in ("--no-before", "--inputs x", "--concrete_function 0", "--inputs-as-nchw x")),
        *((f"{FIX} --check", flag) for flag in ("--trust-model", "--outputs-as-nchw y")),
        *((CHECK, flag) for flag in ("--rename-inputs a,b,c", "--rename-outputs a", "--tag serve", "--outputs y")),
        *((CHECK, flag) for flag in ("--use_default x", "--concrete_function 0", "--load_op_libraries none.so")),
        *((f"{CHECK} --data x.npy", flag) for flag in ("--seed 3", "--range 0,2", "--range x=0,2", "--shape 1,2,3,4")),
        *(("check m.onnx r.npz", flag) for flag in ("--no-before", "--inputs-as-nchw x")),
        ("bench m.onnx --runs 1 --data x.npy", "--seed 1"),
    ],
)
def test_it_warns_and_the_command_still_runs(command, flag, cli):
    assert "no effect" not in cli(*command.split()).err
    result = cli(*command.split(), *flag.split())
    assert result.code == 0 and f"WARNING: {flag.split()[0]} has no effect" in result.err


def test_python_warns_too():
    with pytest.warns(CtpadWarning, match="--signature_def has no effect on an ONNX model"):
        assert check("m.onnx", MODEL, signature_def="serve").passed


def test_convert(cli):
    from tf2onnx_ctpad.cli.demo_networks import unet

    unet((4, 4), width=1, depth=1).save("m.keras")
    result = cli("convert", "m.keras", "-o", "out.onnx", "--tag", "serve", "--outputs", "y", "--no-before")
    warned = {line.split()[1] for line in result.err.splitlines() if "no effect" in line}
    assert (result.code, warned) == (0, {"--tag", "--outputs", "--no-before"})
