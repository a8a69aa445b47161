"""Names that both the command line and the library need. Importing this costs nothing."""

DOMAIN = "ctpad"
PLUGIN_VERSION = 1  # The version in `--extra ctpad:1`, which only enables our handlers and never reaches a file.
OP_VERSION = 1  # The version of our op's format, which models record as their `ctpad` opset import.
KERNEL_OP = "PaddedConvTranspose"

# A model's state is the input `state.NAME`, and the output `state.NAME.next`.
STATE_PREFIX = "state."
STATE_SUFFIX = ".next"

MATCHES = ("ort", "tensorflow", "ort-1.12")
MEASURES = ("dice", "iou", "agreement", "psnr", "snr")
PROVIDERS = ("auto", "cpu", "cuda")

# Protobuf stops parsing at 100 nested messages, and each subgraph takes three.
MAX_NESTING = 30
MOST_WEIGHT_BYTES = 3 << 29  # A larger model is not run in memory, since protobuf ends at 2 GB.
VERBOSE = 15  # tf2onnx's level of logging for its own -v. Its command shows INFO by default.
