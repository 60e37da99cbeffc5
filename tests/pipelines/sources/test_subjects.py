"""A table's column of subjects keeps their photos on one side of the splits."""

import pytest

from alexnet_cupy import AlexNetError
from tests.pipelines.photos import lines
from tests.pipelines.sources.reading import KINDS, counts, flat, listing, read, table

MANY = flat(60)


def with_subjects(header, *values, images=MANY):
    return lines(
        [header, *(",".join([f, k, *(f"s{v(n)}" for v in values)]) for n, (f, k) in enumerate(images.items()))]
    )


def sides(source, subject):
    return [{subject(int(file.stem)) for file, _ in samples} for samples in source.splits.values()]


@pytest.mark.parametrize("header", ["lesion_id", "Patient ID", "subject", "video"])
@pytest.mark.parametrize("subject", [lambda n: n % 30, lambda n: n // 12], ids=["in one class", "in every class"])
@pytest.mark.parametrize("in_folders", [False, True])
def test_a_subject_stays_on_one_side(header, subject, in_folders, tmp_path):
    images = {f"{kind}/{name}": kind for name, kind in MANY.items()} if in_folders else MANY
    source = read(tmp_path, images | {"a.csv": with_subjects(f"file,label,{header}", subject)})
    train, val = sides(source, subject)
    assert (sum(counts(source)), train & val) == (60, set())
    assert {key for _, key in source.splits["val"]} == set(KINDS)

    loose = read(tmp_path, {}, group_by="none")
    assert set.intersection(*sides(loose, subject))
    assert listing(loose) == listing(read(tmp_path, {"a.csv": table("file,label", "{file},{kind}", MANY)}))


def test_of_two_subjects_the_wider_counts_and_crossed_ones_need_the_flag(tmp_path):
    nested = with_subjects("file,label,lesion,patient", lambda n: n // 2, lambda n: n // 6)
    assert not set.intersection(*sides(read(tmp_path, MANY | {"a.csv": nested}), lambda n: n // 6))
    with pytest.raises(AlexNetError, match=r"'video', 'person'.*--group-by"):
        read(tmp_path, {"a.csv": with_subjects("file,label,video,person", lambda n: n // 6, lambda n: n % 10)})
    assert not set.intersection(*sides(read(tmp_path, {}, group_by="Person"), lambda n: n % 10))
    with pytest.raises(AlexNetError, match="has a column 'farm'"):
        read(tmp_path, {}, group_by="farm")


def test_given_splits_that_share_a_subject_need_the_flag(tmp_path):
    text = with_subjects("file,label,patient", lambda n: n // 6)
    with pytest.raises(AlexNetError, match=r"3 training image.s. show a subject that is also in validation"):
        read(tmp_path, MANY | {"a.csv": text, "val.txt": lines(flat(3))})
    assert counts(read(tmp_path, {}, group_by="none")) == [57, 3]
    assert counts(read(tmp_path, {}, group_by="patient")) == [54, 3]
