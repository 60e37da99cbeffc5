"""What pictures and tables say, and what they leave out."""

import shutil
import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.text import Text

from tests.commands import succeed, train_words

DRAWS_CURVES = True


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """The texts in the last picture."""
    monkeypatch.chdir(tmp_path)
    texts, save = [], Figure.savefig

    def note(figure, *arguments, **options):
        texts[:] = [text.get_text() for text in figure.findobj(Text)]
        with warnings.catch_warnings(action="error"):  # matplotlib warns of each box that it draws
            save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", note)
    return texts


def test_the_curves_name_the_ablations(tiny_set, drawn):
    succeed(
        *train_words(tiny_set, "run", "--epochs", 1, "--without", "lrn", "--without", "crops", "--activation", "tanh")
    )
    assert {"tiny, without crops, without lrn, with tanh", "validation, top-5"} <= set(drawn)


def test_five_classes_have_no_top_5_and_do_not_compare_with_eight(tiny_set, tiny_run, tmp_path, drawn):
    shutil.copytree(tiny_set.parent / "photos", "photos", ignore=shutil.ignore_patterns("disc", "dots", "ring"))
    succeed("prepare", "--imagenet", "photos", "--size", 28)
    said = succeed(*train_words("prepared", "run", "--epochs", 1)).output + str(drawn)
    said += succeed("info", "run").output + succeed("eval", "--cpu").output + succeed("compare", "run").output
    assert (said.count("validation error"), "top-5" in said) == (4, False)

    shutil.copytree(tiny_run, tmp_path / "eight")
    result = succeed("compare", "eight", "run")
    assert "different data (set 1: eight; set 2: run)" in result.stderr
    assert {"eight (set 1)", "run (set 2)"} <= set(drawn)
    assert [line.count("%") for line in result.stdout.splitlines()] == [1, 6, 5, 0]
    assert "do not compare" in result.stdout
    assert "Warning" not in succeed("compare", "eight", tiny_run).stderr


def make_font(path, letters):
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "peak"])
    builder.setupCharacterMap({ord(letter): "peak" for letter in letters})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "peak": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "peak": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Peaks", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def test_the_users_fonts_are_used_and_otherwise_they_are_spelt_out(tiny_run, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    font_manager.fontManager.addfont(make_font(tmp_path / "peaks.ttf", "猫汉한"))
    monkeypatch.setitem(rcParams, "font.family", ["DejaVu Sans", "Peaks"])
    for name, shown, warned in [("é猫汉한", "é猫汉한", 0), ("猫犬", "猫\\u72ac", 1)]:
        shutil.copytree(tiny_run, tmp_path / name)
        assert succeed("compare", name).stderr.count("The font lacks") == warned
        assert shown in drawn
