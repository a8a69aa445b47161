"""The shape of the package: its public names, the direction of its imports, and what it needs."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tf2onnx_ctpad
from lab.cases.onnx_layers import draw

ROOT = Path(__file__).parents[1]
# A module may import its own level and those before it.
LEVELS = [
    {"common", "errors", "__version__"},
    {"kernel", "shapes"},
    {"ir"},
    {"conv_transpose"},
    {"targets", "receptive_field"},
    {"passes", "float16.rewrite", "float16.emulation"},
    {"runtime"},
    {"data", "placement"},
    {"validate", "float16"},
    {"pipeline", "prediction"},
    {"handlers"},
    {"load"},
    {"validate.check", "validate.verification", "converting", "fixing"},
    {"bench"},
    {"convert"},
    {"cli"},
    {"__init__", "__main__", "_autoload", "_packaging"},
]
ONLY_IN = {
    "tf2onnx": {"handlers"},
    "tensorflow": {"handlers", "load", "demo_networks"},
    "keras": {"load", "demo_networks"},
    "onnxruntime": {"runtime"},
    "rich": {"cli"},
}
SOURCES = [*ROOT.glob("tf2onnx_ctpad/**/*.py"), *ROOT.glob("handlers/**/*.py")]


def imports(text):
    """What a module imports, be it with a statement, `require` or `import_module`."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("require", "import_module")):
            yield from (name.value.split(".") for name in node.args[:1] if isinstance(name, ast.Constant))


def test_imports_through_require_count():
    assert list(imports("tf = require('tensorflow')\nimportlib.import_module('a.b')")) == [["tensorflow"], ["a", "b"]]


def part_of(names):
    """Return the entry of LEVELS that a module of the package belongs to."""
    both = ".".join(names[:2])
    return both if any(both in level for level in LEVELS) else names[0]


def test_imports_point_one_way():
    level = {name: index for index, names in enumerate(LEVELS) for name in names}
    for path in SOURCES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        owner = "handlers" if parts[0] == "handlers" else part_of(parts[1:])
        for package, *rest in imports(path.read_text()):
            assert {owner, path.stem} & ONLY_IN.get(package, {owner}), (path, package)
            if package.startswith("tf2onnx_ctpad"):
                imported = "handlers" if package.endswith("handlers") else part_of(rest)
                assert level[imported] <= level[owner], (path, rest)
            elif owner in ("common", "kernel") or path.stem == "geometry":
                assert package in sys.stdlib_module_names, (path, package)


def test_the_ir_package_knows_no_transposed_convolution():
    for path in ROOT.glob("tf2onnx_ctpad/ir/*.py"):
        assert not re.search(r"ConvTranspose|KERNEL_OP|\bDOMAIN\b", path.read_text()), path


def test_every_package_is_installed():
    listed = set(re.findall(r'^    "(tf2onnx_ctpad[\w.]*)",', (ROOT / "pyproject.toml").read_text(), re.MULTILINE))
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    assert listed == {re.sub("^handlers", "tf2onnx_ctpad_handlers", name) for name in folders}


def test_public_names_resolve_and_no_module_shadows_one():
    modules = {path.stem for path in (ROOT / "tf2onnx_ctpad").iterdir()}
    assert modules & set(tf2onnx_ctpad.__all__) == {"convert"}
    assert all(callable(getattr(tf2onnx_ctpad, name)) for name in set(tf2onnx_ctpad.__all__) - {"convert"})


def without(blocked, *arguments, cwd):
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked!r}))\n"
    script += "from tf2onnx_ctpad.cli.main import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    "blocked, arguments, code, text",
    [
        (["numpy", "onnx", "rich"], ["--version"], 0, tf2onnx_ctpad.__version__),
        (["numpy", "onnx", "rich"], ["convert", "--help"], 0, "--saved-model"),
        (["tensorflow", "tf2onnx", "onnxruntime"], ["fix", "m.onnx", "-o", "fixed.onnx"], 0, "Wrote"),
        (["tensorflow", "tf2onnx", "onnxruntime"], ["audit", "m.onnx"], 1, "to fix it"),
        (["tensorflow", "tf2onnx"], ["check", "m.onnx", "--onnx", "m.onnx"], 0, "passes"),
        (["tensorflow"], ["convert", "m.tflite", "-o", "out.onnx"], 2, "pip install tensorflow"),
        (["onnxruntime"], ["check", "m.onnx", "--onnx", "m.onnx"], 2, "pip install onnxruntime"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_each_command_needs_only_its_own_dependencies(blocked, arguments, code, text, tmp_path):
    onnx.save(draw(1)[0], tmp_path / "m.onnx")
    (tmp_path / "m.tflite").write_bytes(b"\0\0\0\0TFL3")
    result = without(blocked, *arguments, cwd=tmp_path)
    assert result.returncode == code and text in result.stdout + result.stderr and "Traceback" not in result.stderr
