"""The manual's examples run, its flags exist, and its links lead somewhere.

The examples are found by their code fences, and each page's are run in order in a folder of their own.
`shrunk` says how a command is made small, and `NOT_RUN` lists what a test cannot run.
"""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import click
import numpy as np
import pytest
from PIL import Image
from scipy.io import loadmat
from scipy.stats import spearmanr

from alexnet_cupy import load
from tests.cli.test_prepare import hosted  # noqa: F401
from tests.commands import ROOT, main, succeed
from tests.conftest import SIMULATED
from tests.interchange.model_zoo import host_small_caffe
from tests.nets import TINY, TINY_FILE

DRAWS_CURVES = True

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"(?:^|[\s!])alexnet-cupy (.*)")

# If such a line holds an `alexnet-cupy` command, its arguments are still parsed.
NOT_RUN = {
    r"pip |make |source ": "installs into an environment; tests/test_install.py does that",
    r"mpiexec |srun ": "needs a launcher, and perhaps a cluster; tests/replicas/ starts real ranks",
    r"alexnet-cupy train --gpus 0 1 2": "replaces its process with mpiexec; tests/replicas/ runs that",
    r"alexnet-cupy bench": "times a large matrix product, whatever the model; tests/cli/ runs it with a small one",
    r"jupyter ": "starts a server; tests/test_notebook.py runs the notebook",
    r"python -m experiments ": "writes into the clone, or trains for hours; tests/experiments/ runs it",
    r"\.venv/bin/": "starts these tests, or the simulator that they use",
}


def examples(page):
    """("python", a block) or ("sh", a line). Outside `sh` blocks, as in a notebook's cell, only our commands count."""
    for language, block in FENCE.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield "python", block
            continue
        for line in block.replace("\\\n", " ").splitlines():
            if not line.startswith("#") and (COMMAND.search(line) or (language == "sh" and line.strip())):
                yield "sh", line.lstrip("$! ")


def find_command(words):
    """The click command that the words start with, and the rest of them."""
    command = main
    while isinstance(command, click.Group) and words and (inner := command.get_command(None, words[0])):
        command, words = inner, words[1:]
    return command, words


def parse(words):
    command, arguments = find_command(words)
    assert not isinstance(command, click.Group), f"There is no command {words}"
    return command.make_context(command.name, list(arguments)).params


def shrunk(words):
    """The last value of a flag wins, so the page's own values are still parsed."""
    name, flags = words[0], parse(words)
    words = ["photos" if word == "/data" else word for word in words]
    if name == "prepare" and (flags["imagenet"] or flags["download"]):
        words += ["--size", TINY.input.size]
    if name in ("train", "check") and not flags.get("init"):
        succeed("info", flags["model"] or "alexnet")  # the preset must exist
        words += ["--model", TINY_FILE]
    if name == "train":
        words += ["--epochs", 1, "--batch-size", 8, *["--keep-epochs", "all"] * bool(flags["keep_epochs"])]
    return [str(word) for word in words]


def make_room(words):
    """A page's examples are often alternatives, so a new set or run replaces the one before it."""
    flags = parse(words)
    if words[0] in ("train", "adapt"):
        shutil.rmtree(flags["run"], ignore_errors=True)
    elif words[0] == "prepare" and (flags["imagenet"] or flags["download"]):
        shutil.rmtree(flags["out"], ignore_errors=True)


def run_line(line, request):
    found = COMMAND.search(line)
    words = shlex.split(found[1], comments=True) if found else []
    if any(re.match(start, line) for start in NOT_RUN):
        if words:
            parse(words)
        return
    assert line.startswith("alexnet-cupy "), "Only our own commands are run. Give the reason in NOT_RUN."

    words = shrunk(words)
    make_room(words)
    ids = parse(words).get("gpus", [])
    if not ids:
        succeed(*words)
    elif SIMULATED:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(request.getfixturevalue("machine").hardware, "gpus", 2)
            succeed(*words)
    else:  # one real card can stand for both
        succeed(*words, "--gpus", *request.getfixturevalue("gpus")[: len(ids)])


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """What the pages take the reader to have: photos, a prepared set and a finished run."""
    folder, random = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    names = [f"photos/{animal}/IMG_{number:04}.jpg" for animal in ("cat", "dog") for number in range(6)]
    for name in (*names, "heldout/cat/a.jpg", "heldout/dog/b.jpg", "holiday/beach.jpg", "cat.jpg", "dog.jpg"):
        cells = random.integers(0, 160, (6, 6, 3), np.uint8)
        cells[..., int("cat" in name)] += 95
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(cells).resize((80, 64), Image.Resampling.BICUBIC).save(folder / name)
    shutil.copytree(folder / "photos", folder / "stimuli")
    (folder / "names.txt").write_text("cat\ndog\n")
    succeed("prepare", "--imagenet", folder / "photos", "--out", folder / "prepared", "--size", TINY.input.size)
    succeed("train", "--data", folder / "prepared", "--run", folder / "run", "--model", TINY_FILE, "--cpu")
    return folder


def add_foreign_files(text, caffe):
    """The inputs of `import`. They are slow to make, so only a page that names them gets them."""
    if "caffenet-12.onnx" in text:
        Path("caffenet-12.onnx").write_bytes(caffe.SerializeToString())
    if "checkpoint.pth" in text:
        import torch

        from tests.interchange.test_importing import torchvision_alexnet

        torch.save(torchvision_alexnet(classes=2).state_dict(), "checkpoint.pth")


def assert_agrees_with_the_run(name, probability):
    (expected,) = load("run/best.h5", "cpu").predict("photos/cat/IMG_0001.jpg")
    assert (name, float(probability)) == (["cat", "dog"][expected.argmax()], pytest.approx(expected.max(), abs=1e-4))


@pytest.mark.usefixtures("hosted", "gpus")
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, belongings, server, tmp_path, monkeypatch, capsys, request):
    shutil.copytree(belongings, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    add_foreign_files(page.read_text(encoding="utf-8"), host_small_caffe(server, monkeypatch))
    if SIMULATED:  # the simulator is slow, so a line without --gpus runs as on a laptop
        request.getfixturevalue("machine").hardware.gpus = 0

    variables, before = {}, set(Path().iterdir())
    for language, code in examples(page):
        try:
            if language == "python":
                exec(code, variables)
                if "onnxruntime" in code:
                    assert_agrees_with_the_run(*capsys.readouterr().out.split())
            else:
                run_line(code, request)
        except Exception as error:
            error.add_note(f"In this example of {page.name}:\n{code}")
            raise

    written = {path.name for path in set(Path().iterdir()) - before}
    if page.name == "looking.md":
        views = ("maps", "units-conv2", "focus", "batch", "mistakes", "health")
        assert written == {"report.html", *(f"{view}.png" for view in views)}
    if page.name == "features.md":
        assert written == {"features.h5", "features.png", "learning", "rdms.mat", "probes", "lesioned.h5"}
        rdms = variables["rdms"]
        assert list(rdms) == ["untrained", "epoch_0", "epoch_1"]
        np.testing.assert_array_equal(loadmat("rdms.mat")["epoch_1"], rdms["epoch_1"])
        pairs = [rdm[np.triu_indices(len(rdm), 1)] for rdm in rdms.values()]
        np.testing.assert_allclose(variables["likeness"].ravel(), [spearmanr(own, pairs[-1])[0] for own in pairs])
        assert variables["model"].class_names[variables["guess"]] == "toaster"
    if page.name == "own-photos.md":
        assert written == {"predictions.png", "model.onnx", "tuned", "own"}
        assert all(Path(name).exists() for name in ("tuned/best.h5", "own/best.h5", "own/curves.png"))


def flags_of(command):
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)} | {"--help"}
    inner = command.list_commands(None) if isinstance(command, click.Group) else []
    return own.union(*(flags_of(command.get_command(None, name)) for name in inner))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_in_the_text_exists(page):
    """After a command's name, it must be that command's."""
    scripts = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("experiments/*.py"), ROOT / "alexnet_cupy/reference.py"]
    of_scripts = set(
        re.findall(
            r'(?:add_argument\(|argv.*)"(--[a-z][\w-]*)"',
            "".join(script.read_text(encoding="utf-8") for script in scripts),
        )
    )
    for code in re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text(encoding="utf-8"))):
        if not code.startswith("scancel "):
            command, _ = find_command(code.removeprefix("alexnet-cupy ").split())
            known = flags_of(command) | (of_scripts if command is main else set())
            assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", code)) <= known, code


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {name}#{anchor}"
    assert all(f"({page.relative_to(ROOT).as_posix()})" in README.read_text(encoding="utf-8") for page in PAGES[1:])


def test_the_readme_shows_the_real_model():
    shown = tomllib.loads(dict(FENCE.findall(README.read_text(encoding="utf-8")))["toml"])
    presets = dict(line.split(maxsplit=1) for line in succeed("info").stdout.splitlines())
    preset = tomllib.loads(Path(presets["alexnet"].strip()).read_text(encoding="utf-8"))
    assert shown == {key: preset[key] for key in ("columns", "layers")}


def test_the_model_in_the_models_page_is_valid(tmp_path):
    (tmp_path / "shown.toml").write_text(
        dict(FENCE.findall((ROOT / "docs/models.md").read_text(encoding="utf-8")))["toml"], encoding="utf-8"
    )
    assert "fc2" in succeed("info", tmp_path / "shown.toml").stdout


def test_every_source_file_that_a_page_names_exists():
    folders = ("alexnet_cupy", "pipelines", "cli", "tests", "benchmarks", "experiments")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|cuh?))`", page.read_text(encoding="utf-8")):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name}: {name}"
