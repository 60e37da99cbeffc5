"""Finding letters for users' names. Matplotlib's own font has no Chinese, Japanese or Korean, and it tries no other."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def find_letters(figure: Figure) -> bool:
    """Give each text the installed fonts that it needs. False if none has some letter, which becomes its number."""
    found_all = True
    for text in figure.findobj(Text):
        if (words := text.get_text()).isascii():
            continue
        families = list(text.get_fontfamily())
        own = [_letters_of(font_manager.findfont(font_manager.FontProperties(family=[name]))) for name in families]
        for letter in dict.fromkeys(words.replace("\n", "")):
            if not any(ord(letter) in letters for letters in own):
                if family := _family_with(letter):
                    families += [family] * (family not in families)
                    text.set_fontweight("normal")  # it may have no bold
                else:
                    words = words.replace(letter, letter.encode("unicode_escape").decode())
                    found_all = False
        text.set(text=words, fontfamily=families)
    return found_all


@cache
def _family_with(letter: str) -> str | None:
    for path in _installed():
        if ord(letter) in _letters_of(path):
            if all(font.fname != path for font in font_manager.fontManager.ttflist):
                font_manager.fontManager.addfont(path)
            return next(font.name for font in font_manager.fontManager.ttflist if font.fname == path)
    return None


@cache
def _installed() -> list[str]:
    """As they are today, which matplotlib's stored list may not be. Plain sans faces come first."""
    paths = [path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower()]
    return sorted(paths, key=lambda path: ("sans" not in path.lower(), "regular" not in path.lower(), path))


@cache
def _letters_of(path: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):
        if (font := FT2Font(path)).scalable:  # colour emoji are not
            return frozenset(font.get_charmap())
    return frozenset()
