"""The README's commands run, and print what it shows."""

import re
from pathlib import Path

import pytest

from manual import ROOT, blocks, shell

README = (ROOT / "README.md").read_text()
AGAINST_NAN = 15  # These nodes keep the 3D network's instance normalisations right on CUDA at one pixel.


@pytest.mark.starts_tensorflow
@pytest.mark.sweep
def test_demo_and_every_command(tmp_path):
    (own := tmp_path / "unet3d.keras").write_bytes(b"the user's own")
    # Installing and scripts/test are what got us here.
    first, *lines = re.findall(r"^(?:tf2onnx-ctpad|python) .*", "".join(blocks(README, "sh")), re.MULTILINE)
    demo = shell(first, tmp_path)
    assert own.read_bytes() == b"the user's own" and (tmp_path / "unet3d-2.keras").exists()
    stock, ours = (
        re.findall(rf"{name} +(\d) of \d +\S+ +\S+ +(\d+) .* (\w+)", demo)
        for name in ("stock tf2onnx", "tf2onnx-ctpad")
    )
    assert [(off, verdict) for off, _, verdict in ours] == [("0", "passes")] * 3
    assert stock[0][0] == "2" and stock[1][2] == "DIFFERS"
    assert int(stock[2][1]) > 5 * (int(ours[2][1]) - AGAINST_NAN)
    shell("python -c \"import keras; keras.saving.load_model('unet2d.keras').export('saved_model')\"", tmp_path)

    assert len(lines) >= 5
    for line in lines:
        shell(line, tmp_path)
    assert 0.2 < pytest.importorskip("tifffile").imread(tmp_path / "mask.tif").mean() < 0.8
    (tmp_path / "example.py").write_text("".join(blocks(README, "python")))
    assert shell("python example.py", tmp_path) == "True\n"


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text())
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / (target or Path(page).name)).read_text()
        assert anchor in map(anchor_of, re.findall(r"^#+ (.*)", text, re.MULTILINE))
    assert page == "README.md" or f"]({page})" in README
