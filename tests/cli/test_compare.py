from PIL import Image

from tests.commands import metrics, refusal, succeed, train_words


def test_two_runs(tiny_set, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed(*train_words(tiny_set, "_$\\frac{$", "--epochs", 2, "--without", "lrn"))
    _, first, second, _ = (line.split() for line in succeed("compare", tiny_run, "_$\\frac{$").stdout.splitlines())
    best = min(reversed(metrics(tiny_run)), key=lambda line: line["val_top1_error"])
    assert (first[1], first[5], *first[7:10]) == (f"{best['val_top1_error']:.1%}", "16", str(best["epoch"]), "of", "10")
    assert (second[0], second[9]) == ("_$\\frac{$", "2")
    assert Image.open("compare.png").size == (1300, 380)


def test_bad_input(tiny_set, tmp_path):
    assert "not a run folder" in refusal("compare", tmp_path)
    succeed(*train_words(tiny_set, tmp_path, "--steps", 1))
    assert "has not finished an epoch" in refusal("compare", tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"epoch": 1')
    assert "is damaged" in refusal("compare", tmp_path)
