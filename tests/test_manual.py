"""The commands of the manual's pages, run as they are written. Those that train also get a tiny model's options."""

import re
import shlex
import shutil

import pytest

from tests.harness import ROOT, TINY, get_shared_path, yolobatch
from tests.tiling.scenes import write_scenes
from yolobatch.cli import list_command_options
from yolobatch.demo import write_demo_dataset
from yolobatch.storage import Location

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["yolobatch"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("first-model.md", "runs/quick/predictions/*/counts.csv"),
        ("runs.md", "compare.html"),
        ("large-images.md", "runs/*/predictions/*/detections.json"),
        ("from-yolov5.md", "runs/exp/export/model.onnx"),
    ],
)
def test_a_pages_commands_work(page, result, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("labelled", "january"):
        shutil.copytree(shapes, name)
    shutil.copytree(shapes / "JPEGImages", "photos")
    shutil.copy(get_shared_path("weights/yolov5n.pt"), ".")
    write_demo_dataset(Location.from_url(tmp_path / "february"), count=12, seed=1)
    write_scenes(tmp_path / "aerial", 3, (1100, 300), lambda rng: rng.integers(16, 30, 20))
    for command, *arguments in extract_commands(page):
        if "anchor_count" in list_command_options(command):
            arguments += TINY if "epochs" in list_command_options(command) else TINY[:6]
        yolobatch(command, *arguments).assert_succeeded()
    assert list((tmp_path / "OUT").glob(result))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^:#)]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
