"""Installed outside the checkout, all three ways in work. The heavy dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import onnx
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, assert_safe_for_cuda, run

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[2]


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_three_ways_in(origin, tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    if origin == "wheel":  # built from the sdist, so this covers that too
        call(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(target).namelist()
        top_level = {name.split("/")[0] for name in names if "dist-info" not in name}
        assert top_level == {"tf2onnx_ctpad", "tf2onnx_ctpad_handlers", "tf2onnx_ctpad.pth"}
        assert {path.name for path in ROOT.glob("tf2onnx_ctpad/*/**/*.[ch]*") if "__pycache__" not in path.parts} <= {
            Path(name).name for name in names
        }
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@test.invalid", "commit", "-m", "test"],
        ):
            call("git", *arguments, cwd=source)
        target = f"git+{source.as_uri()}"

    python = tmp_path / "venv" / "bin" / "python"
    call(sys.executable, "-m", "venv", tmp_path / "venv", cwd=tmp_path)
    call(python, "-m", "pip", "install", "--no-deps", target, cwd=tmp_path)
    shutil.rmtree(source)
    # A folder named in a .pth file is searched, but its own .pth files are not run: our editable install stays out.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in call(python, "-c", "import tf2onnx_ctpad_handlers as h; print(h.__file__)", cwd=tmp_path)
    assert call(python, "-c", "import sys; print('tf2onnx_ctpad' in sys.modules)", cwd=tmp_path) == "False\n"

    module, x, w = tf.Module(), random_array([1, 3, 4, 2]), random_array([3, 3, 3, 2], 1)
    module.serve = tf.function(
        lambda x: tf.nn.conv2d_transpose(x, w, [1, 6, 8, 3], 2), input_signature=[tf.TensorSpec(x.shape)]
    )
    tf.saved_model.save(module, str(tmp_path / "saved"), signatures=module.serve)
    api = "import tf2onnx_ctpad; tf2onnx_ctpad.convert.from_saved_model('saved', output_path='c.onnx')"
    call(
        python,
        "-m",
        "tf2onnx.convert",
        "--saved-model",
        "saved",
        "--output",
        "a.onnx",
        "--extra",
        "ctpad:1",
        cwd=tmp_path,
    )
    call(python.with_name("tf2onnx-ctpad"), "convert", "saved", "-o", "b.onnx", cwd=tmp_path)
    call(python, "-c", api, cwd=tmp_path)
    for name in "abc":
        assert_safe_for_cuda(onnx.load(tmp_path / f"{name}.onnx"))
        assert_close(run(tmp_path / f"{name}.onnx", x), module.serve(x))
