"""The CUDA back end through nvcc: its machine code, and what the real provider does with it. Nothing runs on a GPU."""

import re

import numpy as np
import onnx
import pytest

from conftest import unavailable
from lab.cases.kernel_calls import call, decoder_layer
from lab.cases.onnx_layers import layer_model, random_array
from lab.gpu import machine_code, pretend
from support import run
from tf2onnx_ctpad import fix, kernel_library
from tf2onnx_ctpad.kernel.facts import facts_of, requirements
from tf2onnx_ctpad.runtime import availability

pytestmark = pytest.mark.nvcc
X, W = random_array([1, 2, 3, 4]), random_array([2, 2, 3, 3], 1)
MODEL, HALF = (
    fix(layer_model(X.shape, W.astype(dtype), strides=[2, 2], pads=[0, 0, 1, 1]), strategy="kernel") for dtype in "fe"
)


@pytest.fixture(scope="module")
def cuda_library():
    library = kernel_library()
    if not facts_of(library).has_cuda:
        unavailable("nvcc was not found")
    return library


def test_every_architecture_builds_with_no_spills(cuda_library):
    log = cuda_library.with_suffix(".log").read_text()
    built = set(map(int, re.findall(r"for 'sm_(\d+)'", log)))
    assert built == set(facts_of(cuda_library).architectures) >= {75, 80, 86, 89, 90, 100, 120}
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}
    assert "sm_75" in requirements(cuda_library)[-1] and "driver" in requirements(cuda_library)[-2]


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_large_tile_is_mostly_multiply_adds(architecture, cuda_library):
    log = cuda_library.with_suffix(".log").read_text()
    registers = re.findall(rf"{machine_code.LARGE_TILE}\w+' for 'sm_{architecture}'.*?Used (\d+) reg", log, re.DOTALL)
    loops = machine_code.main_loops(cuda_library, architecture)
    assert len(registers) == len(loops) == 2 and max(map(int, registers)) <= 128
    assert min(loop.multiply_adds / loop.instructions for loop in loops) >= 0.75


def test_the_provider_places_the_op(cuda_library, place):
    for placement in place(MODEL, HALF, kernel=cuda_library):
        assert (placement.op_types(on_cpu=False), placement.op_types(on_cpu=True)) == (["PaddedConvTranspose"], [])
        assert placement.copies == 0
    assert np.array_equal(run(MODEL, X, cuda_library), run(MODEL, X, kernel_library(cpu_only=True)))


def test_a_driver_that_rejects_it_gives_a_warning_and_the_crop_form(cuda_library, null_libraries, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    code = "import numpy; serving.session('m.onnx', 'cuda').run(None, {'x': numpy.ones((1, 2, 3, 4), 'f')})"
    process, engines = pretend.run(code, tmp_path)
    assert process.returncode == 0 and len(engines) == 1, process.stderr
    assert re.search(r"(?i)run as `crop`.*CUDA back end does not run here.*(driver|device)", process.stderr)
    if availability.gpu_name() is None:  # the launch must fail with CUDA's reason, before it touches these pointers
        with pytest.raises(RuntimeError, match=r"(?i)driver|device"):
            call(cuda_library, "ctpad_cuda_run", decoder_layer("2D 256>256, 8x8, k5").struct(), [256] * 4, 0)
