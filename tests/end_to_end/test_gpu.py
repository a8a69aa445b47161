"""`pytest -m gpu`: the layer space and the networks on a real GPU. The unmarked tests rehearse that code on the CPU."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from lab.cases.networks import NETWORKS
from lab.gpu import gpu_cases, gpu_onnxruntime, gpu_pack
from lab.gpu.gpu_report import Mode, Status
from tf2onnx_ctpad.cli.demo_networks import unet
from tf2onnx_ctpad.runtime import availability

PATHS = [str(Path(__file__).parents[2] / "scripts"), os.environ.get("PYTHONPATH")]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, PATHS))}


@pytest.fixture(scope="module")
def gpu():
    if problem := availability.cuda_problem():
        pytest.skip(f"no usable GPU: {problem}")


def assert_all_pass(entries):
    entries = list(entries)
    assert [entry for entry in entries if entry.status is Status.FAILED] == []
    if unchecked := [entry.message for entry in entries if entry.status is Status.NOT_CHECKED]:
        pytest.skip(unchecked[0])


@pytest.mark.gpu
@pytest.mark.parametrize("key", [*gpu_pack.LAYER_SEEDS, *NETWORKS])
def test_values_placement_and_the_kernels_bits_on_cuda(key, gpu):
    case = gpu_pack.layer_case(key) if isinstance(key, int) else gpu_pack.network_case(key)
    assert_all_pass(gpu_onnxruntime.check_layer(Mode.GPU, case))


@pytest.mark.gpu
def test_the_whole_gpu_check(gpu, tmp_path):
    """It prints the times, which -s shows."""
    gpu_cases.save(gpu_pack.default_cases(), tmp_path / "b.zip")
    assert (
        subprocess.run(
            [sys.executable, "-m", "lab.gpu.gpu_check", "run", tmp_path / "b.zip"], env=ENVIRONMENT
        ).returncode
        == 0
    )


@pytest.fixture(scope="module")
def cases():
    race = gpu_pack.race_case("a U-Net", unet((8, 8), width=32, depth=1), (1, 8, 8, 1))
    return [*map(gpu_pack.layer_case, range(4)), *gpu_pack.graph_cases(), race, replace(race, kind="small race")]


def gpu_check(folder, cases, *flags, prologue=""):
    """It runs in a process of its own, since it forks."""
    gpu_cases.save(cases, folder / "b.zip")
    code = f"import sys\n{prologue}\nfrom lab.gpu import gpu_check\nsys.exit(gpu_check.main())"
    command = [sys.executable, "-c", code, "run", "b.zip", "--runs", "1", "--json", "r.json", *flags]
    process = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    report = json.loads((folder / "r.json").read_text())
    return process, report | {"entries": {entry["name"]: entry for entry in report["entries"]}}


@pytest.mark.parametrize("engine", ["onnxruntime", "torch"])
def test_rehearsal_on_the_cpu_passes_right_cases_and_fails_a_wrong_one(engine, cases, library, tmp_path):
    if not importlib.util.find_spec(engine):
        pytest.skip(f"{engine} is not installed")
    case = next(case for case in cases if case.steps)
    wrong = replace(case, name="wrong", arrays=case.arrays | {"expected": case.arrays["expected"] * 1.1})
    process, report = gpu_check(tmp_path, [wrong, *cases], "--engine", engine, "--rehearse")
    assert process.returncode == 1 and "no GPU result" in process.stdout and report["mode"] == "rehearsal"
    failed = [entry for entry in report["entries"].values() if entry["status"] == "failed"]
    assert len(failed) == 4 and all(
        "wrong" in entry["name"] and "relative error" in entry["message"] for entry in failed
    )
    if engine == "onnxruntime":
        assert len(report["entries"][engine]["figures"]["options_raced_on_a_gpu"]) == 6
        raced = report["entries"]["race of a U-Net in float16"]["figures"]["candidates"]
        assert {"stock", "grow", "kernel"} < {item["variant"] for item in raced if item["timing_ms"]}


def test_on_pretend_libraries_it_gets_to_its_end_and_gives_no_figure(cases, null_libraries, tmp_path):
    process, report = gpu_check(tmp_path, cases, "--pretend")
    assert process.returncode == 0 and report["finished"] and "no GPU result" in report["label"], process.stdout
    assert report["entries"]["state through Runner with CUDA graphs"]["status"] == "passed"
    raced = report["entries"]["race of a U-Net in float32"]["figures"]["candidates"]
    assert len({tuple(item["options"]) for item in raced if item["agrees"]}) == 6
    assert not any(item["timing_ms"] for item in raced)


def test_it_survives_a_crash_and_an_error_and_stops_at_the_deadline(cases, tmp_path):
    prologue = """
import os, time
from lab.gpu import gpu_onnxruntime
real = gpu_onnxruntime.check_model
trouble = {"crash": os.abort, "error": lambda: 1 / 0, "hang": lambda: time.sleep(600), "fine": lambda: None}
gpu_onnxruntime.check_model = lambda mode, case: trouble[case.name]() or real(mode, case)
"""
    model = next(case for case in cases if case.kind == "model")
    troubled = [replace(model, name=name) for name in ("crash", "error", "fine", "hang")]
    process, report = gpu_check(tmp_path, [*troubled, cases[0]], "--rehearse", "--deadline", "8", prologue=prologue)
    statuses = [report["entries"][name]["status"] for name in ("crash", "error", "fine", "hang", "layer 0")]
    assert (process.returncode, statuses) == (1, ["failed", "failed", "passed", "not checked", "not checked"])


def test_without_a_gpu_the_check_refuses_to_pass(cases, tmp_path):
    if availability.gpu_name():
        pytest.skip("this machine has a GPU")
    process, _ = gpu_check(tmp_path, cases[:1])
    assert process.returncode == 2 and "no engine can run here" in process.stderr
