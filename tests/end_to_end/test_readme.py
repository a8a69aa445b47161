"""The README's commands run, and print what it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == (1 if "# exit 1" in command else 0), (command, result.stdout, result.stderr)
    return result.stdout


@pytest.mark.starts_tensorflow
def test_demo_and_every_command(tmp_path):
    (own := tmp_path / "unet3d.keras").write_bytes(b"the user's own")
    demo = shell("tf2onnx-ctpad demo --save .", tmp_path)
    assert own.read_bytes() == b"the user's own" and (tmp_path / "unet3d-2.keras").exists()
    stock, ours = (
        re.findall(rf"{name} +(\d) of \d +\S+ +\S+ +(\d+) .* (\w+)", demo)
        for name in ("stock tf2onnx", "tf2onnx-ctpad")
    )
    assert [(off, verdict) for off, _, verdict in ours] == [("0", "passes")] * 3
    assert stock[0][0] == "2" and stock[1][2] == "DIFFERS" and int(stock[2][1]) > 5 * int(ours[2][1])
    shell("python -c \"import keras; keras.saving.load_model('unet2d.keras').export('saved_model')\"", tmp_path)

    (transcript,) = blocks("console")
    command, _, shown = transcript.removeprefix("$ ").partition("\n")
    figures = r"\d\.\de-0[5-9]|\d+\.\d+\.\d+"  # a small error and a release, which differ between machines
    assert re.sub(figures, "", shell(command, tmp_path)) == re.sub(figures, "", shown)
    # Installing and scripts/test are what got us here.
    lines = [
        line for block in blocks("sh") for line in block.splitlines() if line.startswith(("tf2onnx-ctpad", "python"))
    ]
    assert len(lines) >= 5
    for line in lines:
        shell(line, tmp_path)
    (tmp_path / "example.py").write_text("".join(blocks("python")))
    assert shell("python example.py", tmp_path) == "True\n"


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text())
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / (target or Path(page).name)).read_text()
        assert anchor in [title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
    assert page == "README.md" or f"]({page})" in README
