"""Photos are related by their pixels in any turn, and by their paths where the pixels bear that out."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from alexnet_cupy import AlexNetError
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import examples
from alexnet_cupy.pipelines.dataset.related import Looks, find_related, first_equal
from alexnet_cupy.pipelines.dataset.similarity import SIGNATURE, signature
from alexnet_cupy.pipelines.dataset.spectra import are_among, spectra_of
from alexnet_cupy.pipelines.sources.table import Flags
from tests.outside_data import unpack_outside
from tests.pipelines.photos import encode, scene, write_tree
from tests.pipelines.preparing import prepare


def signed(photos):
    return np.array([signature(Preprocessing(64).read(photo)) for photo in photos], SIGNATURE)


def spectra(photos):
    return spectra_of(signed(photos)["thumbnail"])


def assert_groups(rows):
    """Each row is a path that starts with the class, a picture, and what it shows."""
    paths, photos, shown = zip(*rows, strict=True)
    labels = first_equal(np.array([path.partition("/")[0] for path in paths]))
    groups = find_related(Looks.of(signed(photos), labels, list(paths))).groups
    assert groups.tolist() == first_equal(np.array(list(map(str, shown)))).tolist()


def frame(seed, number):
    """Too far from the next to be its near duplicate."""
    return scene(seed, 176).crop((8 * number, 0, 8 * number + 128, 128))


def visitor(seed, number):
    picture = scene(0, 128)
    picture.paste(scene([1, seed], 28), (50, 50))
    noise = np.random.default_rng([seed, number]).normal(0, 2, (128, 128, 3))
    return Image.fromarray(np.uint8((picture + noise).clip(0, 255)))


@pytest.mark.parametrize("turn", Image.Transpose)
def test_a_smaller_copy_is_found_in_every_turn(turn):
    photos = [scene(n).resize((128, 96)) for n in range(40)]
    copies = [encode(photo.transpose(turn).reduce(2), quality=60) for photo in photos]
    assert_groups([(f"a/{n}.jpg", photo, n % 40) for n, photo in enumerate(photos + copies)])
    assert are_among(spectra(copies), spectra(photos[:30])).tolist() == [True] * 30 + [False] * 10


def test_classes_that_differ_by_a_flip_are_related_and_rightly_labelled(tmp_path, caplog):
    tree = {f"left/{n}.jpg": encode(scene(n)) for n in range(20)}
    tree |= {f"right/{n}.jpg": encode(ImageOps.mirror(scene(n))) for n in range(20)}
    prepare(write_tree(tmp_path / "source", tree), tmp_path / "out", 32)
    names = open_split(tmp_path / "out", "val").names
    assert (len(names), names[:2], caplog.text) == (4, names[2:], "")


@pytest.mark.parametrize(
    ("name", "clips"),
    [
        ("clip{clip}/{number}.jpg", 12),
        ("aug_{clip}_0_{noise}.jpg", 12),
        ("IMG_{clip}_jpg.rf.{noise:x}.jpg", 12),
        ("Пациент {clip} (срез {number}).png", 12),
        ("2019-{day}/patient{clip}/{number}.png", 36),
        ("clip{clip}/{number}.jpg", 4),
        ("{word}img{clip}.jpg", 12),
        ("img{clip:03}{word}.jpg", 12),
    ],
)
def test_paths_relate_what_the_pixels_bear_out(name, clips):
    rows, words = [], ["", "rot_", "zoom_", "aug_blur_", "dark_"]
    for label, clip, number in np.ndindex(2, clips, 5):
        path = name.format(clip=clip, number=number, noise=911 * number + 37 * clip, day=clip % 3, word=words[number])
        rows.append((f"{label}/{path}", frame([label, clip], number), (label, clip)))
    assert_groups(rows)


def test_one_class_of_videos_is_found_among_classes_whose_shared_dates_mean_nothing():
    rows = [("{}/{}_{}.jpg".format(*key), scene(key), key) for key in np.ndindex(5, 12, 4)]
    assert_groups(rows + [(f"videos/{clip}_{n}.jpg", frame(clip, n), clip) for clip, n in np.ndindex(12, 4)])


@pytest.mark.parametrize("lengths", [(7, 7), (7, 5, 3)])
def test_a_few_long_videos(lengths):
    shots = [(label, clip, n) for label in range(3) for clip, length in enumerate(lengths) for n in range(2 * length)]
    assert_groups([(f"{c}/clip{clip}_frame{n}.jpg", frame([c, clip], n / 4), (c, clip)) for c, clip, n in shots])


def test_real_and_chance_groups_in_one_class_are_told_apart():
    rows = [(f"a/clip{clip}_{n}.jpg", frame(clip, n), clip) for clip, n in np.ndindex(8, 4)]
    rows += [(f"a/web{100 + site}_{n}.jpg", scene([1, site, n]), (site, n)) for site, n in np.ndindex(20, 4)]
    assert_groups(rows + [(f"a/scan {200 + n}.jpg", scene([2, n]), -1 - n) for n in range(11)])


@pytest.mark.parametrize(("are_the_same", "kept"), [(True, 60), (False, 120)])
def test_a_clip_of_one_name_in_two_splits_is_dropped_only_if_it_is_one_clip(are_the_same, kept, tmp_path):
    tree, said = {}, []
    for label, clip, n in np.ndindex(2, 12, 5):
        tree[f"train/{label}/clip{clip}_{n}.jpg"] = encode(frame([label, clip], n))
        if clip < 6 and n < 2:
            tree[f"val/{label}/clip{clip}_{n + 5}.jpg"] = encode(frame([label, clip + 99 * (not are_the_same)], n + 5))
    source = write_tree(tmp_path / "in", tree)
    assert prepare(source, tmp_path / "out", 32, announce=said.append).images["train"] == kept
    assert any("related, as their paths and pixels show: for example, train/0/clip" in line for line in said)
    assert len(set(open_split(tmp_path / "out", "val").groups)) == 12
    assert prepare(tmp_path / "in", tmp_path / "all", 32, Flags(group_by="none")).images["train"] == 120


def test_frames_that_were_dealt_to_both_splits_are_refused_with_a_way_out(tmp_path):
    splits = ["train"] * 4 + ["val"]
    tree = {f"{splits[n]}/{c}/v{clip}_{n}.jpg": encode(frame([c, clip], n)) for c, clip, n in np.ndindex(2, 12, 5)}
    with pytest.raises(AlexNetError, match=r"Every training image of 0, 1 is .* --val-fraction 0.1"):
        prepare(write_tree(tmp_path / "in", tree), tmp_path / "out", 32)
    assert prepare(tmp_path / "in", tmp_path / "out", 32, Flags(val_fraction=0.1)).images == {"train": 88, "val": 8}


@pytest.mark.parametrize(("visitors", "frames"), [(15, 6), (4, 15), (60, 1)])
def test_a_fixed_cameras_chain_falls_apart_into_its_visitors(visitors, frames):
    shots = enumerate(np.ndindex(2 * visitors, frames))
    rows = [(f"{seed % 2}/{n}.jpg", visitor(seed, number), seed) for n, (seed, number) in shots]
    paths, photos, shown = zip(*rows, strict=True)
    relations = find_related(Looks.of(signed(photos), np.array(shown) % 2, list(paths)))
    by_visitor = relations.groups.reshape(-1, frames)
    assert (by_visitor == by_visitor[:, :1]).all()
    assert len(set(relations.groups)) >= 0.6 * 2 * visitors
    assert relations.crowded_classes.tolist() == [0, 1]


def test_a_fixed_cameras_new_visitors_and_blank_pictures_are_not_taken_for_learnt_ones():
    learnt = [visitor(seed, number) for seed, number in np.ndindex(30, 3)]
    assert not are_among(spectra(visitor(seed, 0) for seed in range(30, 60)), spectra(learnt)).any()
    assert are_among(spectra(encode(photo, quality=95) for photo in learnt), spectra(learnt)).mean() > 0.8
    blank = spectra(Image.new("RGB", (64, 64), (grey,) * 3) for grey in range(0, 256, 8))
    assert not are_among(blank, blank).any()


def test_a_spectrum_never_changes_and_holds_no_layout():
    pixels = np.uint8(np.arange(16 * 16 * 3).reshape(1, 16, 16, 3) ** 2 // 2400)
    assert spectra_of(pixels).tobytes().hex() == "515152acf53d1b0f0f06000100000000000002010000000000000000"
    assert np.array_equal(spectra_of(pixels[:, ::-1].swapaxes(1, 2)), spectra_of(pixels))


def test_the_demos_pictures_stay_distinct():
    random = np.random.default_rng(0)
    drawn = [(name, n) for count in (400, 50) for name in examples.FIGURES for n in range(count)]
    rows = [(f"{name}/{n:04}.jpg", examples._draw(name, 64, random), row) for row, (name, n) in enumerate(drawn)]
    assert_groups(rows)


def test_imagenette_gains_no_groups_and_loses_no_validation_photo(tmp_path):
    prepare(unpack_outside("imagenette.tar.gz", tmp_path) / "imagenette", tmp_path / "out", 64, workers=1)
    train, val = (open_split(tmp_path / "out", split) for split in ("train", "val"))
    assert len({*train.groups, *val.groups}) == 3600
    assert not are_among(val.spectra(), train.spectra()).any()
