import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import gridsight
from benchmarks.audit import random_dataset
from gridsight.data.findings import FAULTS, NOTES, Finding
from tests.auditing.sets import SQUARE, THIN, TINY, random_boxes, trainer_matches, write_set

MARKUP = "</script><img src=x onerror=document.title=1>"
NAMES = [MARKUP, "<!--<script>", '{{ 7 * 7 }} "größe" &amp;']
STEM = "<img src=x onerror=document.title=1>&'"


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    programs = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not all(programs):
        pytest.skip("needs Chromium and ChromeDriver")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        *flags.split(),
        "disable-component-update",
        "window-size=1280,1000",
        *["no-sandbox"] * as_root,
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    random, size = np.random.default_rng(0), (640, 480)
    images = {f"train/{number}": random_boxes(random, 12, size) for number in range(3)}
    # Ratios of exactly 4 and 3.3 to the first anchor, and a centre on grid lines.
    edges = [SQUARE, (320, 240, 40, 40), (200, 200, 33, 13)]
    images[f"train/{STEM}"] = [THIN, *[(x, *TINY[1:]) for x in range(20, 260, 20)], *edges]
    data = write_set(tmp_path_factory.mktemp("set"), images, NAMES, size)
    (data.parent / "labels" / "train" / f"{STEM}2.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    out = tmp_path_factory.mktemp("out") / "report.html"
    return gridsight.audit(data, out=out), out


@pytest.fixture
def page(browser, report):
    browser.get(report[1].as_uri())
    yield browser
    assert browser.get_log("browser") == []


def texts(page, selector):
    return page.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def click(page, selector, index):
    page.execute_script("document.querySelectorAll(arguments[0])[arguments[1]].click()", selector, index)


@pytest.mark.parametrize(("refitted", "steps_left"), [(0, 0), (0, 7), (1, 20)])
def test_the_page_counts_as_the_assigner_does(page, report, refitted, steps_left):
    result = report[0]
    click(page, "#anchor-sets button", refitted)
    page.find_element("id", "slider").send_keys("\ue010" + "\ue012" * steps_left)  # End, then Left
    anchor_t = (40 - steps_left) / 10
    anchors = result.options.refit.anchors if refitted else result.setup.anchors
    matches = trainer_matches(result.split, replace(result.setup, anchors=anchors, anchor_t=anchor_t))
    positives = matches.positive.sum((0, 1, 2)).numpy()
    unmatched = (positives == 0).sum()
    expected = [f"{anchor_t:g}", str(unmatched), str(int(matches.fits.sum())), str(positives.sum())]
    assert texts(page, "#threshold, #unmatched, #matches, #positives") == expected
    assert page.find_element("css selector", ".dots.missed").get_attribute("d").count("M") == unmatched

    for index in range(result.images):
        click(page, "#strip button", index)
        image = [result.place(path) for path in result.split.images].index(texts(page, "#picture-name")[0])
        own = positives[result.split.owners == image]
        shown = zip(
            texts(page, "#labels span:first-child"), texts(page, "#labels span:last-child"), strict=True
        )
        assert {int(line.split()[1]): count.split()[0] for line, count in shown} == {
            line: str(count or "unmatched") for line, count in enumerate(own, 1)
        }


@pytest.mark.parametrize("line", [1, 14, 15], ids=["unmatched", "square", "on grid lines"])
def test_clicking_a_label_lights_up_the_cells_that_train_it(page, report, line):
    result = report[0]
    assert STEM in texts(page, "#picture-name")[0]  # the worst picture comes first
    click(page, "#labels button", texts(page, "#labels span:first-child").index(f"line {line}"))
    row = np.flatnonzero((result.split.owners == result.images - 1) & (result.split.lines == line))[0]
    rows = trainer_matches(result.split, result.setup, nearest=True).positives()
    own = rows.cls == row
    cells = set(zip(*(values[own].tolist() for values in (rows.level, rows.column, rows.row)), strict=True))
    lit = page.execute_script(
        "return [...document.querySelectorAll('#levels .cell')]"
        ".map(cell => ['width', 'x', 'y'].map(name => +cell.getAttribute(name)))"
    )
    assert {([8, 16, 32].index(side), x / side, y / side) for side, x, y in lit} == cells != set()
    assert len(texts(page, "#levels .shape.fits")) == (0 if line == 1 else 6)


def test_a_label_can_be_chosen_on_the_picture(page):
    target = page.find_elements("css selector", "#picture .target")[0]
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", target)
    target.click()
    assert texts(page, "#label-name")[0].endswith("40 × 40 px")  # noqa: RUF001


def test_names_stay_text(page):
    assert sorted(texts(page, "#classes td.text")) == sorted(NAMES)
    assert set(texts(page, "#labels span:nth-child(2)")) == set(NAMES)
    assert any(STEM in text for text in texts(page, "#unmatched-labels .path"))
    assert any(STEM in text for text in texts(page, "#files .path"))
    assert page.title.startswith("Audit of")
    assert texts(page, "[onerror]") == []


def test_the_page_fits_a_phone(page):
    screen = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    width = page.execute_script("return document.documentElement.scrollWidth")
    page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 360


def test_a_page_stays_under_20_mb_whatever_the_set(tmp_path, tmp_path_factory):
    # Noise does not compress, and each of these characters takes five bytes or more once escaped.
    noise = tmp_path / "noise.bmp"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8)).save(noise)
    long = "'" * 2000
    dataset = random_dataset(40_000, classes=2000)
    split = replace(dataset.splits["train"], offsets=np.arange(81) * 500, sizes=np.full((80, 2), 800))
    split = replace(split, images=[str(noise)] * 80, label_files=[f"/generated/{long}"] * 80)
    findings = [Finding(kind, long, long) for kind in NOTES | FAULTS for _ in range(150)]
    dataset = replace(dataset, splits={"train": split}, names=[long] * 2000, findings=findings)
    out = tmp_path_factory.mktemp("out") / "large.html"
    gridsight.audit(dataset, img=1280, hyp="anchor_t=1.5", out=out)
    assert 12e6 < out.stat().st_size < 20e6
