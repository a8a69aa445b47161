"""`pytest -m gpu`: the layer space and the networks on a real GPU. The unmarked tests rehearse that code on the CPU."""

import importlib.util
from dataclasses import replace

import pytest

from lab.cases.networks import NETWORKS
from lab.gpu import gpu_cases, gpu_check, gpu_onnxruntime, gpu_pack
from tf2onnx_ctpad import CtpadError, kernel_library
from tf2onnx_ctpad.kernel.facts import facts_of
from tf2onnx_ctpad.runtime import sessions


@pytest.fixture(scope="module")
def gpu():
    if problem := sessions.cuda_problem():
        pytest.skip(f"no usable GPU: {problem}")


@pytest.fixture(scope="module")
def cuda_library(gpu):
    try:
        library = kernel_library()
    except CtpadError as error:
        pytest.skip(f"the kernel cannot be built: {error}")
    if not facts_of(library).has_cuda:
        pytest.skip("nvcc was not found")
    return library


def make_case(key):
    return gpu_pack.layer_case(key) if isinstance(key, int) else gpu_pack.network_case(key)


@pytest.mark.gpu
@pytest.mark.parametrize("key", [*gpu_pack.LAYER_SEEDS, *NETWORKS])
def test_values_and_placement_on_cuda(key, gpu):
    case = make_case(key)
    assert [gpu_onnxruntime.faults(case, strategy, "cuda") for strategy in ("crop", "grow", "subpixel")] == [[], [], []]


@pytest.mark.gpu
@pytest.mark.parametrize("key", [*gpu_pack.LAYER_SEEDS, *NETWORKS])
def test_kernel_values_and_bits_on_cuda(key, cuda_library):
    assert gpu_onnxruntime.faults(make_case(key), "kernel", "cuda") == []


@pytest.mark.gpu
def test_kernel_beside_cudnn(cuda_library):
    """It prints the times (see them with -s), and asserts only values and bits."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    from lab.gpu import gpu_torch

    gpu_torch.configure()
    assert gpu_torch.race_cudnn(cuda_library, "cuda", 30) == []


@pytest.fixture(scope="module")
def cases():
    return [*map(gpu_pack.layer_case, range(8)), gpu_pack.network_case("1D U-Net", width=2)]


@pytest.mark.parametrize("engine", ["onnxruntime", "torch"])
def test_rehearsal_on_the_cpu_passes_right_cases_and_fails_a_wrong_one(engine, cases, library, tmp_path, capsys):
    pytest.importorskip(engine)
    arguments = ["run", str(tmp_path / "b.zip"), "--engine", engine, "--rehearse", "--runs", "1"]
    gpu_cases.save(cases, tmp_path / "b.zip")
    assert gpu_check.main(arguments) == 0
    assert "no GPU result" in capsys.readouterr().out

    case = next(case for case in cases if case.steps)
    gpu_cases.save(
        [replace(case, arrays=case.arrays | {"expected": case.arrays["expected"] * 1.1})], tmp_path / "b.zip"
    )
    assert gpu_check.main(arguments) == 1
    assert capsys.readouterr().out.count("relative error") == 4


def test_without_a_gpu_the_check_refuses_to_pass(cases, tmp_path, capsys):
    if sessions.gpu_name():
        pytest.skip("this machine has a GPU")
    gpu_cases.save(cases[:1], tmp_path / "b.zip")
    assert gpu_check.main(["run", str(tmp_path / "b.zip")]) == 2
    assert "no engine can run here" in capsys.readouterr().err
