"""`python -m tf2onnx_ctpad`."""

import sys

from tf2onnx_ctpad.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
