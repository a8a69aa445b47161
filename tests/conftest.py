"""Shared fixtures. Nothing here imports TensorFlow, since some CI steps run without it."""

import os
import sys
from collections import namedtuple
from pathlib import Path

import pytest

from tf2onnx_ctpad import CtpadError, kernel_library
from tf2onnx_ctpad.cli.main import main
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.placement import null_cuda, probe

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("CTPAD_CACHE", str(Path(__file__).parents[1] / ".cache" / "kernel"))
pytest.register_assert_rewrite("kernel_support", "support", "tf_support")

Result = namedtuple("Result", "code out err")


class SkipAtTensorFlow:
    """An import hook that skips whichever test or test module imports TensorFlow."""

    def find_spec(self, name, path, target=None):
        if name in ("tensorflow", "keras", "tf_keras", "tf2onnx"):
            pytest.skip("--quick leaves out TensorFlow", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the tests that need neither TensorFlow nor a compiler")


def pytest_configure(config):
    if config.getoption("quick"):
        sys.meta_path.insert(0, SkipAtTensorFlow())


def pytest_runtest_setup(item):
    is_slow = {"library", "null_libraries", "models"} & set(item.fixturenames) or "kernel" in item.path.parts[-2:]
    if item.config.getoption("quick") and (is_slow or item.get_closest_marker("starts_tensorflow")):
        pytest.skip("--quick leaves out TensorFlow, compilers and published models")


def unavailable(reason):
    """CI installs every tool, so there a missing one is a failure and not a skip."""
    if os.environ.get("CTPAD_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def refused(cli):
    """Run a command that must end with exit 2 and one line, and return that line."""

    def run(*arguments):
        result = cli(*arguments)
        lines = [line for line in result.err.splitlines() if not line.startswith("WARNING")]
        assert (result.code, len(lines)) == (2, 1), result
        assert "--debug shows where" not in lines[0]
        return lines[0]

    return run


@pytest.fixture(scope="session")
def models():
    if not os.environ.get("CTPAD_MODELS"):
        pytest.skip("CTPAD_MODELS does not name the folder of real models")
    return Path(os.environ["CTPAD_MODELS"])


@pytest.fixture(scope="session")
def null_libraries():
    try:
        return null_cuda.libraries()
    except CtpadError as error:
        unavailable(f"the do-nothing CUDA libraries cannot be built: {error}")


@pytest.fixture
def place(null_libraries):
    """The real CUDA provider's answer for each model."""

    def ask(*models, kernel=None):
        answers = probe.ask([OnnxModel(model) for model in models], kernel)
        assert [answer for answer in answers if isinstance(answer, CtpadError)] == []
        return answers

    return ask


@pytest.fixture(autouse=True)
def provider_is_asked_only_on_request(request, monkeypatch):
    """Each question starts a process, and hundreds of tests run `check` without looking at its copies."""
    if "null_libraries" not in request.fixturenames:
        monkeypatch.setattr(probe, "ask", lambda models, **_: [CtpadError("this test does not ask")] * len(models))


@pytest.fixture(scope="session")
def library():
    """The CPU back end of the kernel library."""
    try:
        return kernel_library(cpu_only=True)
    except CtpadError as error:
        unavailable(f"the kernel cannot be built: {error}")
