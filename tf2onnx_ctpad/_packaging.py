"""The build step that ships our `.pth` file. Only setuptools imports this module."""

from pathlib import Path

from setuptools.command.build_py import build_py

# Python runs this line at every start, so it imports nothing unless the command is `tf2onnx.convert ... ctpad:N`.
_PTH_LINE = (
    "import sys; "
    "all(word in ' '.join(getattr(sys, 'orig_argv', ())) for word in ('tf2onnx.convert', 'ctpad:')) "
    "and __import__('tf2onnx_ctpad._autoload', fromlist=['arm']).arm()\n"
)
# `.pth` files run in name order, and this one must follow the one that makes an editable install importable.
_PTH_NAME = "tf2onnx_ctpad.pth"


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is packed from install_lib, and never sees build_lib.
        editable_root = getattr(self.get_finalized_command("install"), "install_lib", None)
        folder = Path(editable_root if self.editable_mode and editable_root else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _PTH_NAME).write_text(_PTH_LINE)
