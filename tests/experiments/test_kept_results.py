"""`docs/paper.md` says what the kept runs say, and a clone can repeat it without the data."""

import shutil
from pathlib import Path

from PIL import Image

from experiments.__main__ import KEPT, NAMES, main
from tests.commands import ROOT


def test_the_page_has_the_tables_of_the_kept_runs_and_each_claim_has_its_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(KEPT, "results", ignore=shutil.ignore_patterns("*.png", "*.h5", "few-images"))
    before = set(Path().rglob("*"))
    main(["all", "--results", "results"])

    verdicts, measurements, _ = capsys.readouterr().out.split("\n\n")
    tables = [block for block in (ROOT / "docs/paper.md").read_text("utf-8").split("\n\n") if block.startswith("|")]
    assert tables[0] == verdicts
    assert "| `dropout` | epochs to 40% training error | without: 25.7 ± 1.5 | with: 38.0 ± 0.0 |" in measurements

    pictures = set(Path().rglob("*")) - before
    assert pictures == {Path(f"results/{name}.png") for name in NAMES}
    assert len({Image.open(picture).tobytes() for picture in pictures}) == len(NAMES)


def test_a_name_gives_its_own_claims_alone(tmp_path, capsys):
    for name in ("baseline", "dropout"):
        shutil.copytree(KEPT / name, tmp_path / name)
    main(["dropout", "--results", str(tmp_path), "--data", str(tmp_path / "none")])
    rows = capsys.readouterr().out.split("\n\n")[0].splitlines()[2:]
    assert [row.split(" | ")[0] for row in rows] == [
        "| 4.2: Dropout curbs overfitting",
        "| 4.2: Dropout takes more steps",
    ]
    assert [picture.name for picture in tmp_path.glob("*.png")] == ["dropout.png"]
