"""The hook for the stock `python -m tf2onnx.convert --extra ctpad:1`."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from tf2onnx_ctpad.errors import CtpadError, ModelDiffers, printable
from tf2onnx_ctpad_handlers.plugin import register

if TYPE_CHECKING:
    from tf2onnx_ctpad_handlers.converted_model import ConvertedModel


def attach() -> None:
    """Register the handlers, verify before saving, and report a `CtpadError` as our own command does."""
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, CtpadError):
            previous(kind, error, traceback)
            return
        print(f"tf2onnx-ctpad: error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(1 if isinstance(error, ModelDiffers) else 2)

    sys.excepthook = report
    register()
    from tf2onnx_ctpad_handlers.patches import saving  # It needs the tf2onnx that has only now been imported.

    saving.before_saving.append(_verify)


def _verify(converted: ConvertedModel, args: Any) -> None:
    """Load the source again in our own way, since the graph that stock holds has already been rewritten."""
    from tf2onnx_ctpad.converting import ConvertOptions, verify_again
    from tf2onnx_ctpad.load.spec import KINDS, SourceFile, SourceOptions
    from tf2onnx_ctpad.validate.verdicts import Verdict
    from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

    if args is None:  # A script of the user's own has these words on its command line.
        return
    paths = {kind: getattr(args, kind.replace("-", "_")) for kind in KINDS}
    kind, path = next((kind, path) for kind, path in paths.items() if path)
    reading = SourceOptions(
        args.inputs,
        args.outputs,
        args.tag,
        args.signature_def[0] if args.signature_def else None,
        args.concrete_function,
        args.use_graph_names,
        kept_inputs=[value.name for value in converted.model.graph.input],
        trust_model=True,  # Stock has loaded it, and so has run its code.
    )
    stock = Tf2onnxOptions(
        inputs_as_nchw=args.inputs_as_nchw,
        outputs_as_nchw=args.outputs_as_nchw,
        shape_override=args.shape_override,
        continue_on_error=args.continue_on_error,
    )
    options = ConvertOptions(
        tf2onnx=stock, rename_inputs=args.rename_inputs or (), rename_outputs=args.rename_outputs or ()
    )
    verification = verify_again(SourceFile(kind, Path(path), reading), converted, options)
    if verification.verdict is Verdict.DIFFERS:
        raise ModelDiffers(f"{verification.message} It was not written. `tf2onnx-ctpad convert --no-verify` writes it")
    logger = logging.getLogger("tf2onnx.ctpad")
    level = logging.INFO if verification.verdict is Verdict.AGREES else logging.WARNING
    logger.log(level, "tf2onnx-ctpad: %s", printable(verification.message))
