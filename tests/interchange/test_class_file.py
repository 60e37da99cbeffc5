import json

import pytest

from alexnet_cupy import AlexNetError
from alexnet_cupy.interchange.class_file import read_classes

NAMES = ["tench, Tinca tinca", "jack-o'-lantern", "crane"]
WNIDS = ["n01440764", "n03590841", "n02012849"]
NUMBERED = dict(enumerate(NAMES))


def each(line):
    return "".join(line.format(n=n, m=n + 1, name=name) + "\n" for n, name in NUMBERED.items())


FORMS = {
    "a list": json.dumps(NAMES, indent=1),
    "keys out of order": json.dumps(dict(reversed(NUMBERED.items()))),
    "class_to_idx": json.dumps({name: n for n, name in reversed(NUMBERED.items())}),
    "config.json": json.dumps({"id2label": NUMBERED, "size": 224}),
    "a dictionary": "{" + ",\n ".join(f"{n}: {name!r}" for n, name in NUMBERED.items()) + "}",
    "an assignment": f"# The classes\nclasses = {NAMES!r}\n",
    "a dictionary's inside": each("{n}: {name!r},"),
    "a list's inside": each("{name!r},"),
    "numbers after": each("{name} {n}"),
    "numbers from 1": each("{m}. {name}"),
    "a header": "id,name\n" + each('{n},"{name}"'),
    "yaml": each("- {name}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_syntax_stays_in_a_name(form, tmp_path):
    (path := tmp_path / "classes").write_text(FORMS[form])
    assert read_classes(path) == list(zip(NAMES, NAMES, strict=True))


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "café"), ("utf-16", "dog"), ("utf-16-le", "dog")])
def test_only_utf8_is_read(encoding, name, tmp_path):
    (path := tmp_path / "classes.txt").write_bytes(f"cat\n{name}".encode(encoding))
    with pytest.raises(AlexNetError, match="UTF-8"):
        read_classes(path)


def test_imagenet_class_index(tmp_path):
    (path := tmp_path / "index.json").write_text(json.dumps(dict(enumerate(zip(WNIDS, NAMES, strict=True)))))
    assert read_classes(path) == list(zip(WNIDS, NAMES, strict=True))


@pytest.mark.parametrize(
    "names",
    [
        ["grade 1", "grade 2"],
        ["1 star", "2 stars", "3 stars"],
        ["Boeing 737", "Airbus 320"],
        ["[other]", "cat"],
        ["0", "1"],
    ],
)
def test_numbers_and_brackets_of_the_names_own_stay(names, tmp_path):
    (path := tmp_path / "classes.txt").write_text("\n".join(names))
    assert [name for _, name in read_classes(path)] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [("{0: 'a',\n 1: 'b',", "is neither"), ('{"0": "a", "2": "b"}', "count up"), ("['a', open('x')]", "is neither")],
)
def test_what_does_not_parse_is_refused(text, message, tmp_path):
    (path := tmp_path / "classes.txt").write_text(text)
    with pytest.raises(AlexNetError, match=message):
        read_classes(path)
