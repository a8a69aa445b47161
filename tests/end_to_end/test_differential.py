"""A quick run of `scripts/differential`."""

import re
import subprocess
import sys

import pytest

from lab.differential import try_convert, try_fix
from manual import ROOT
from support import sampled


@pytest.mark.filterwarnings("ignore::tf2onnx_ctpad.CtpadWarning")
@pytest.mark.parametrize("first", sampled([0, 2500, 20, 40, 60, 2520, 2540], 1))
def test_random_graphs_convert_rightly(first):
    verdicts = {seed: try_convert(seed) for seed in range(first, first + 20)}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict.is_fault} == {}
    assert sum(verdict.kind == "right" for verdict in verdicts.values()) >= 15


@pytest.mark.parametrize("first", sampled(range(0, 300, 50), 1))
def test_chains_of_fix_keep_the_values(first):
    verdicts = {seed: try_fix(seed, verify=seed >= 250) for seed in range(first, first + 50)}  # Verifying is slow.
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict.kind != "right"} == {}


def test_a_fold_that_can_only_follow_our_op_once_its_function_is_there():
    assert try_fix(285).kind == "right"


@pytest.mark.parametrize("seed", [1915, 4242])
def test_an_outputs_stored_size_that_was_inferred_wrongly_and_cannot_be_confirmed(seed):
    assert try_fix(seed).kind == "right"


@pytest.mark.filterwarnings("ignore::tf2onnx_ctpad.CtpadWarning")
@pytest.mark.parametrize(
    "seed", [735, 1407, 1665, 1832], ids=["one long mean", "3D pooling", "all cancels", "a row cancels"]
)
def test_a_right_model_is_not_accused(seed):
    assert try_convert(seed).kind == "right"


@pytest.mark.starts_tensorflow
@pytest.mark.parametrize("first", sampled(range(0, 100, 10), 1))
def test_symbolic_sizes_hold_in_real_runs(first):
    """Only a new process can turn oneDNN off, which on some processors returns the input of an empty convolution."""
    command = [sys.executable, "-m", "lab.differential", "sizes", "--first", str(first), "--count", "10"]
    result = subprocess.run(command, cwd=ROOT / "scripts", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) right", result.stdout)[1]) >= 7
