name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest # it has g++, and the conda that fetches onnxruntime's header for the native step
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix: # separate jobs, since the environments together would fill a runner's disk
        steps: ["lint tests cuda_build installs", "sweeps", "old_stack other_runtimes", "native gpu_rehearsal", "lower_bounds cuda_host_code"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # the newest that TensorFlow 2.15 has wheels for
      - run: bash .ci/run ${{ matrix.steps }}
