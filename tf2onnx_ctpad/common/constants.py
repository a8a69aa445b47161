"""Names that both the command line and the library need. Importing this costs nothing."""

DOMAIN = "ctpad"
DOMAIN_VERSION = 1  # also the format version of models that hold our op
KERNEL_OP = "PaddedConvTranspose"

STRATEGY_NAMES = ("crop", "grow", "subpixel", "kernel", "explicit")
MATCHES = ("ort", "tensorflow", "ort-1.12")
PROVIDERS = ("auto", "cpu", "cuda")

# Protobuf stops parsing at 100 nested messages, and each subgraph takes three.
MAX_NESTING = 30
