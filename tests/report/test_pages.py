import shutil

import lxml.html
import pytest

from tests.harness import TINY, yolobatch

pytestmark = pytest.mark.slow

SCRIPT = "<script>alert(1)</script>"


def test_pages_escape_names_and_are_self_contained(shapes, tmp_path):
    source = shutil.copytree(shapes, tmp_path / "source")
    name_options = ["--rename", f"disc=圆形,square={SCRIPT}", "--name", "<b>"]
    hyp_file = tmp_path / "hyp.yaml"
    hyp_file.write_text("lr0: 1e-9\nwarmup_bias_lr: 0")
    yolobatch(
        "run", "--data", source, "--out", tmp_path / "o", *TINY, *name_options, "--epochs", 10, "--hyp", hyp_file
    ).assert_succeeded()
    for file in ("dataset/audit.html", "runs/<b>/report.html"):
        page = lxml.html.parse(tmp_path / "o" / file).getroot()
        assert "圆形" in page.text_content() and SCRIPT in page.text_content()
        assert not page.xpath("//script | //h1/b")
        links = page.xpath("//@src | //*[not(self::a)]/@href")
        assert len(links) > 2 and all(link.startswith("data:") for link in links)
    text = page.text_content()
    for expected in (
        "has not begun to converge",
        "Precision and recall",
        "Confusion",
        "Worst misses",
        "waiting for data",
    ):
        assert expected in text
