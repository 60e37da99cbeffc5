"""Reports as a reader meets them, in headless Chromium."""

import json
import re
import shutil
from contextlib import chdir
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.figures.drawing import SMALL
from tests.commands import metrics, succeed, train_words
from tests.nets import TINY_FILE
from tests.pipelines.photos import encode, scene, write_tree

SCREENS = {"laptop": {"width": 1280, "height": 720}, "phone": {"width": 375, "height": 667}}
RUNS = {
    "one run": ["run"],
    "three": ["run", "without-normalisation", "seed 1"],
    "adapted beside trained": ["run", "adapted"],
    "100 classes": ["hundred"],
    "no photos": ["orphan"],
}


@pytest.fixture(scope="module")
def folder(tiny_set, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("reports")):
        shutil.copytree(tiny_set.parent / "photos", "photos")
        succeed(*train_words("photos", "run", "--epochs", 10))
        succeed(*train_words("photos", "without-normalisation", "--epochs", 2, "--without", "lrn"))
        succeed(*train_words("photos", "seed 1", "--epochs", 2, "--seed", 1))
        Path("larger.toml").write_text(TINY_FILE.read_text().replace("size = 28", "size = 32"))
        succeed("train", "--cpu", "--data", "photos", "--model", "larger.toml", "--epochs", 1, "--run", "pretrained")
        succeed("adapt", "--cpu", "--data", "photos", "--weights", "pretrained", "--run", "adapted")
        names = [f"{split}/Staffordshire bullterrier {n}/0.jpg" for split in ("train", "val") for n in range(100)]
        write_tree(Path("many"), {name: encode(scene(number)) for number, name in enumerate(names)})
        succeed(*train_words("many", "hundred", "--epochs", 1))
        succeed(*train_words(shutil.copytree(tiny_set, "gone"), "orphan", "--epochs", 2))
        shutil.rmtree("gone")
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(folder, browser):
    """Opens a report, which must fetch nothing and cause no complaint."""
    complaints = []

    def visit(report, screen="laptop", **options):
        if not (path := folder / f"{report}.html").exists():
            with chdir(folder):
                succeed("report", *RUNS[report], "--cpu", "--out", path)
        page = browser.new_page(viewport=SCREENS[screen], **options)
        page.on("console", complaints.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or complaints.append(request))
        page.goto(path.as_uri())
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert not complaints


def is_in_view(element):
    """Its middle is on the screen, and nothing covers it."""
    return element.evaluate("""element => {
        const box = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")


def rows(page, table):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return {name: rest for name, *rest in page.locator(f"{table} tr").evaluate_all(cells)}


def best_error(run, runs):
    """Beside another run, an adapted one has its error on the photos that they share."""
    if not (adaptation := read_weights(run / "best.h5").adaptation):
        return min(line["val_top1_error"] for line in metrics(run))
    if runs == 1:
        return adaptation.val_top1_error
    return json.loads(succeed("eval", "--cpu", "--json", "--weights", run).stdout)["top1_error"]


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("report", RUNS)
def test_it_opens_with_the_result_and_can_be_read_and_navigated(report, screen, visit, folder):
    page, names = visit(report, screen), RUNS[report]
    errors = {name: best_error(folder / name, len(names)) for name in names}
    verdict, winner = page.locator("#verdict"), min(names, key=errors.get)
    assert re.search(rf"\b{winner}\b[^%]* {errors[winner]:.1%}", verdict.inner_text().partition("against")[0])
    assert all(f"{error:.1%}" in verdict.inner_text() for error in errors.values())
    assert is_in_view(verdict) and is_in_view(page.locator("#curves img").first)
    titles = page.locator("#results thead th").all_inner_texts()
    assert [title for title in titles if "error" not in title] == ["run", "95% interval", "photos", "best epoch"]

    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == SCREENS[screen]["width"]
    texts = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth && image.alt)")
    assert all(texts)
    split_words = """cells => cells.flatMap(cell => [...cell.childNodes].filter(node => node.data).flatMap(node =>
        [...node.data.matchAll(/[A-Za-z]+/g)].filter(word => {
            const range = new Range();
            range.setStart(node, word.index), range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }).map(word => word[0])))"""
    assert not page.locator("th, td, th span, figcaption, figcaption b, h1, h2, h3").evaluate_all(split_words)

    for number, name in enumerate(names, 1):
        section = page.locator(f"#run-{number}")
        own = section.locator("img").evaluate_all("images => images.map(image => image.alt)")
        assert len(set(own)) == len(own)
        assert all(heading.startswith(f"{name}: ") for heading in section.locator("h3").all_inner_texts())
        page.locator("body > nav").get_by_text(name, exact=True).click()
        assert is_in_view(section.locator("h2"))
        links = section.locator("nav a").all()
        assert len(links) == (1 if report == "no photos" else 4 if name == "adapted" else 5)
        for link in links:
            link.click()
            target = link.get_attribute("href")
            assert is_in_view(page.locator(f"h3{target}, {target} h3").first)
            assert is_in_view(page.get_by_text("Top", exact=True)) or len(names) > 2  # their bar scrolls sideways
    page.get_by_text("Top", exact=True).click()
    assert page.evaluate("scrollY") == 0


def test_an_adapted_run_says_what_was_done(visit):
    page = visit("adapted beside trained")
    text = page.locator("#run-2").inner_text()
    assert "and adapted: a new last layer was fitted to 40 photos in 8 classes" in text
    assert "filters, kept unchanged from pretrained" in text
    assert not re.search("epoch|dropout|training shows", text)
    assert "on the same 16 photos" in page.inner_text("#verdict")
    assert "show mistakes --weights adapted --split train" in text
    assert "unchanged" not in page.locator("#run-1").inner_text()
    assert [bool(cell) for cell in rows(page, "#results")["adapted"]] == [True] * 4 + [False] * 3
    assert "different data" not in page.inner_text("body")  # though they are of two sizes
    assert not {"lr", "epochs"} & rows(page, "#differing").keys()


def test_both_grids_give_the_label_the_prediction_and_a_path_from_one_base(visit, folder):
    page = visit("one run")
    for grid, photos in ((".quarters", 8), (".sixths", min(16 * best_error(folder / "run", 1), 12))):
        captions = page.locator(f"{grid} figcaption").all_inner_texts()
        found = [re.fullmatch(r"label: (\w+)\nprediction: \w+, \d+%\n(?:loss: .*\n)?(.*)", text) for text in captions]
        assert len(found) == photos
        for label, path in (match.groups() for match in found):
            assert ((folder / "photos" / path).is_file(), Path(path).parent.name) == (True, label)
    text = page.inner_text("body")
    assert (text.count("Paths are relative to photos."), "Only the validation photos were" in text) == (2, True)
    framed = """cells => cells.filter(cell => getComputedStyle(cell).outlineStyle != 'none')
        .map(cell => cell.cellIndex - cell.parentNode.rowIndex)"""
    assert page.locator(".matrix td").evaluate_all(framed) == [0] * 8


def test_the_settings_that_differ_are_open_and_marked(visit):
    page = visit("three")
    assert page.locator("#differing").is_visible()
    assert list(rows(page, "#differing")) == [
        *("setting", "epochs", "seed", "without", "lr divided at steps", "order of the layers", "norm1")
    ]
    assert page.locator("#differing mark").all_inner_texts() == ["10", "1", "lrn", "25, 38", "none"]
    by_class = [sum(float(cell[:-1]) for cell in row[1:]) for row in list(rows(page, ".classes").values())[1:]]
    assert (by_class, "hardest" in page.inner_text("body")) == (sorted(by_class, reverse=True), False)


def test_a_hundred_classes_are_folded_and_have_pairs_for_a_matrix(visit):
    page = visit("100 classes", "phone")
    assert (page.locator(".classes tbody tr:visible").count(), page.locator(".classes tbody tr").count()) == (20, 100)
    assert (page.locator(".matrix").count(), page.locator(".pairs tbody tr").count()) == (0, 15)


@pytest.mark.parametrize("mode", ["light", "dark", "darkened", "forced colours"])
def test_the_class_errors_stand_out_in_every_colour_scheme(mode, visit):
    forced = "active" if mode == "forced colours" else "none"
    page = visit("one run", color_scheme="light" if mode == "light" else "dark", forced_colors=forced)
    if mode == "darkened":
        page.context.new_cdp_session(page).send("Emulation.setAutoDarkModeOverride", {"enabled": True})
    for cell in (page.locator(".bar").first, page.locator(".bar").last):  # the longest bar and the shortest
        grey = np.asarray(Image.open(BytesIO(cell.screenshot())).convert("L"), int)[3:-3, -45:]
        assert (np.median(grey) > 128) == (mode == "light")
        assert np.abs(grey - np.median(grey)).max() > 140


def test_labels_are_legible_on_paper(visit):
    page = visit("one run")
    paper = page.pdf(prefer_css_page_size=True)
    width = float(re.search(rb"/MediaBox \[0 0 ([\d.]+)", paper)[1]) - 2 * 10 / 25.4 * 72
    page.emulate_media(media="print")
    page.set_viewport_size({"width": round(width * 96 / 72), "height": 700})
    scales = page.locator(".slide img").evaluate_all("images => images.map(image => image.width / image.naturalWidth)")
    assert len(scales) == 6 and min(scales) * SMALL * 72 / 96 > 7
    assert page.locator("#shared").evaluate("list => list.checkVisibility()")
