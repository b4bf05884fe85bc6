import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gridsight.checkpoint import Checkpoint, write_checkpoint
from gridsight.cli import COMMANDS, main
from gridsight.data.demo import write_shapes
from gridsight.model import Detector, ModelSpec
from tests.training.tiny import TINY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "pycon")], ids=lambda page: page.name
)
def test_worked_examples_print_what_they_show(page):
    results = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert results.attempted and not results.failed


def test_the_padding_pages_command(capsys):
    (example,) = blocks(ROOT / "docs/padding.md", "console")
    command, _, output = example.partition("\n")
    assert main(command.split()[2:]) == 0
    assert capsys.readouterr().out == output


def test_the_readmes_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "my-data", {"train": 2, "val": 1}, 64)
    shutil.copy("my-data/images/val/0000.jpg", "photo.jpg")
    # Weights are known by their content, so tiny ones can stand in for the download.
    model = Detector(ModelSpec.from_config(TINY, "tiny"))
    write_checkpoint(Checkpoint(model.spec, model.names, model.state_dict()), tmp_path / "yolov5n.pt")
    for line in "".join(blocks(PAGES[0], "sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    for code in blocks(PAGES[0], "python"):
        exec(code, {})
    made = ("report.html", "found.jpg", "runs/detect/exp/photo.jpg", "runs/train/exp/weights/best.onnx")
    assert all(Path(name).stat().st_size for name in made)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_help_loads_no_heavy_library():
    script = (
        "import contextlib, sys; from gridsight.cli import main\n"
        f"for command in {[[], *([name] for name in COMMANDS)]}:\n"
        "    with contextlib.suppress(SystemExit): main([*command, '--help'])\n"
        "sys.exit(str({'torch', 'numpy', 'cv2', 'rich'} & set(sys.modules) or ''))"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.stderr.strip() == "" and finished.stdout.count("usage:") == len(COMMANDS) + 1
