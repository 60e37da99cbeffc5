"""Labels from a table, for any split."""

import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from alexnet_cupy import AlexNetError
from tests.pipelines.photos import lines, zipped
from tests.pipelines.sources.reading import KINDS, classes, counts, flat, listing, read, said, table

TRAIN, VAL, TEST = flat(12), flat(6, turn=1), flat(3, turn=2)
PLAIN, HELD_OUT = table("file,label", "{file},{kind}"), [9, 3]


def plain(images):
    return table("file,label", "{file},{kind}", images)


def with_paths(**folders):
    return plain({f"{folder}/{name}": kind for folder, images in folders.items() for name, kind in images.items()})


def jsonl(images, label=lambda kind: kind):
    return lines(json.dumps({"file_name": name, "text": "a, b", "label": label(kind)}) for name, kind in images.items())


def one_hot(images, kinds=KINDS):
    rows = [(name, *(str(int(kind == column)) for column in kinds)) for name, kind in images.items()]
    return lines(", ".join(row) for row in [("filename", *kinds), *rows])


def as_parquet(images):
    parquet.write_table(
        pyarrow.table({"file_name": list(images), "label": list(images.values())}), data := io.BytesIO()
    )
    return data.getvalue()


SHAPES = {
    "label after fold": table("file,fold,label", "{file},{odd},{kind}"),
    "file last": table("Class Name,width,height,notes,Image", "{kind},9,9,fine,{file}"),
    "dots in the header": table("file.name,Roi.X1,ClassId", "{file},{odd},{kind}"),
    "no extensions": table("id,breed", "{stem},{kind}"),
    "zeros stripped": table("id,breed", "{n},{kind}"),
    "pandas' index": table(",image_id,target", "{n},{file},{kind}"),
    "an id in another order": "id,file,label\n" + lines(f"{11 - n},{f},{k}" for n, (f, k) in enumerate(TRAIN.items())),
    "number and name": table("path,label,label_name", "{file},{id},{kind}"),
    "the only other column": table("photo,animal", "{file},{kind}"),
    "no header": table("", "{file},{kind}"),
    "no header, class first": table("", "{kind};{file}"),
    "windows paths": table("file,label", "C:\\Users\\me\\shots\\{file},{kind}"),
    "addresses": table("annotator,choice,id,image", "1,{kind},{n},/data/local-files/?d=my%20pets%2F{file}"),
    "tabs": table("file\tfold\tlabel", "{file}\t{odd}\t{kind}"),
    "spaces": table("file fold label", "{file} {odd} {kind}"),
    "semicolons in a caption": table("file,caption,label", "{file},a; b,{kind}"),
    "notes of several lines": table("file,label,notes", '{file},{kind},"at dawn\nby the gate\n\nin the rain"'),
    "notes with other marks": table("file,notes,label", '{file},"a; b\r\nc; d\te\r\nf; ""g"" h",{kind}'),
    "notes among semicolons": table("Pets\n\nfile;notes;label", '{file};"a, b\nc, d\ne, f";{kind}'),
    "a title and missing images": "Pets,,\n" + table("file,fold,label\ngone.jpg,0,yak", "{file},{odd},{kind}"),
    "a prediction beside": table("file,predicted_label,true_label", "{file},cat,{kind}"),
    "json lines": jsonl(TRAIN),
    "lists of one": jsonl(TRAIN, lambda kind: [kind]),
    "a json array": json.dumps([{"image": name, "choice": kind} for name, kind in TRAIN.items()], indent=1),
    "one-hot with totals": one_hot(TRAIN) + "Total,4,4,4\n",
    "one-hot": one_hot(TRAIN),
    "one-hot floats and a fold": lines(
        ["image,fold,cat,dog,owl"]
        + [f"{f[:-4]},{n % 2}," + ",".join(str(float(k == c)) for c in KINDS) for n, (f, k) in enumerate(TRAIN.items())]
    ),
}


@pytest.mark.parametrize("is_named", [False, True], ids=["found", "named"])
@pytest.mark.parametrize("case", SHAPES)
def test_the_columns_are_found_and_printed(case, is_named, tmp_path):
    source = read(tmp_path, {"images": TRAIN, "pets.csv": SHAPES[case]}, "pets.csv" if is_named else None)
    assert counts(source) == HELD_OUT
    assert "pets.csv: files in column " in source.table.remarks[0]


def test_the_remark_names_both_columns(tmp_path):
    remark = read(tmp_path, TRAIN | {"a.csv": SHAPES["label after fold"]}).table.remarks[0]
    assert (
        remark == f"Training labels come from {tmp_path.as_posix()}/a.csv: "
        "files in column 'file', classes in column 'label'."
    )


DUMMY = table("file,label", "{file},cat", TEST)
LAYOUTS = {
    "kaggle": (
        {"train_images": TRAIN, "test_images": TEST, "train.csv": PLAIN, "sample_submission.csv": DUMMY},
        HELD_OUT,
    ),
    "a dummy test.csv": ({"train": TRAIN, "test": TEST, "train.csv": PLAIN, "test.csv": DUMMY}, HELD_OUT),
    "test.csv of other facts": (
        {"train": TRAIN, "test": TEST, "train.csv": PLAIN, "test.csv": table("file,site", "{file},s{odd}", TEST)},
        HELD_OUT,
    ),
    "one table, for train alone": ({"train": TRAIN, "test": TEST, "labels.csv": PLAIN}, HELD_OUT),
    "a table for each": (
        {"train": TRAIN, "val": VAL, "test": TEST, "train.csv": PLAIN, "val.csv": plain(VAL), "test.csv": plain(TEST)},
        [12, 6, 3],
    ),
    "one table with paths": (
        {"train": TRAIN, "val": VAL, "a.csv": with_paths(val=VAL, train=TRAIN)},
        [12, 6],
    ),
    "one table with a split column": (
        {"train": TRAIN, "val": VAL}
        | {"a.csv": table("file,set,label", "{file},valid,{kind}", VAL) + table("", "{file},train,{kind}")},
        [12, 6],
    ),
    "one folder, a split column": (
        {
            "images": TRAIN,
            "a.csv": table("file,split,label", "{file},{odd},{kind}")
            .replace(",0,", ",train,")
            .replace(",1,", ",test,"),
        },
        [3, 3, 6],
    ),
    "one folder, a table for each": (
        {"images": TRAIN, "train.csv": plain(dict([*TRAIN.items()][3:])), "val.csv": plain(flat(3))},
        [9, 3],
    ),
    "one folder, unlabelled test images": (
        {"images": flat(15), "train.csv": PLAIN, "test.csv": "id\n012\n013\n014\n"},
        HELD_OUT,
    ),
    "one's own predictions": ({"train": TRAIN, "test": TEST, "train.csv": PLAIN, "try2.csv": plain(flat(3))}, HELD_OUT),
    "fastai": ({"images": TRAIN, "a.csv": table("fname,is_valid,labels", "{file},{odd},{kind}")}, [6, 6]),
    "isic": (
        {"I_Training_Input": TRAIN, "I_Training_GroundTruth/a.csv": one_hot(TRAIN), "I_Test_Input": TEST},
        HELD_OUT,
    ),
    "hugging face": (
        {"train": TRAIN | {"metadata.jsonl": jsonl(TRAIN)}, "test": VAL | {"metadata.csv": plain(VAL)}},
        [9, 3, 6],
    ),
    "metadata in parquet": ({"train": TRAIN | {"metadata.parquet": as_parquet(TRAIN)}}, HELD_OUT),
    "twin folders": ({"IMAGES_part_1": TRAIN, "images_part_1": TRAIN, "a.csv": PLAIN}, HELD_OUT),
    "parts": ({"part1": flat(6), "part2": dict([*TRAIN.items()][6:]), "a.csv": PLAIN}, HELD_OUT),
    "a table that picks the depth": (
        {
            "2023": classes(2),
            "2024": classes(2),
            "a.csv": with_paths(**{f"{y}/{k}": v for y in (2023, 2024) for k, v in classes(2).items()}),
        },
        HELD_OUT,
    ),
    "bare names that the folders explain": (
        classes() | {"a.csv": "file,label\n" + lines(f"{n}.jpg,{k}" for k in KINDS for n in range(4))},
        HELD_OUT,
    ),
    "a coarser fact": (
        classes()
        | {
            "a.csv": "file,legs\n"
            + lines(f"{k}/{n}.jpg,{'two' if k == 'owl' else 'four'}" for k in KINDS for n in range(4))
        },
        HELD_OUT,
    ),
    "metadata of captions": (classes() | {"metadata.csv": "file_name,text\ncat/0.jpg,a\ncat/1.jpg,b\n"}, HELD_OUT),
    "roboflow": (
        {
            s: files | {"_classes.csv": one_hot(files)}
            for s, files in {"train": TRAIN, "valid": VAL, "test": TEST}.items()
        },
        [12, 6, 3],
    ),
    "beside masks": ({"images": TRAIN, "masks": dict.fromkeys(TRAIN, "mask"), "annotations/a.csv": PLAIN}, HELD_OUT),
    "beside test images": ({"images": TRAIN, "test": TEST, "a.csv": PLAIN}, HELD_OUT),
    "beside thumbnails": (TRAIN | {"small": dict.fromkeys(TRAIN, "small"), "a.csv": PLAIN}, HELD_OUT),
    "zipped": ({"train.zip": zipped({"train": TRAIN}), "labels.csv.zip": zipped({"labels.csv": PLAIN})}, HELD_OUT),
    "a list of classes beside": ({"images": TRAIN, "a.csv": PLAIN, "classes.csv": "0,yak\n1,emu\n"}, HELD_OUT),
    "class folders and a flat test": ({"train": classes(), "test": VAL, "test.csv": plain(VAL)}, [9, 3, 6]),
    "paths of training images": (
        {"train": classes(), "test": {"0.jpg": "?"}, "a.csv": "file,label\ntrain/cat/0.jpg,cat\n"},
        HELD_OUT,
    ),
    "an unreadable table beside class folders": (classes() | {"notes.csv": "é".encode("cp1252")}, HELD_OUT),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_each_split_gets_its_own_labels_though_the_names_repeat(case, tmp_path):
    tree, sizes = LAYOUTS[case]
    source = read(tmp_path, tree)
    assert (source.classes, counts(source), source.table.warnings) == (KINDS, sizes, [])


def test_a_named_table_labels_its_own_split_and_the_others_find_theirs(tmp_path):
    tree, sizes = LAYOUTS["a table for each"]
    for split in ("train", "val", "test"):
        assert counts(read(tmp_path, tree, f"{split}.csv")) == sizes
    assert counts(read(tmp_path, tree, "train.csv", val_fraction=0.5)) == [6, 6, 3]


def test_a_named_table_brings_its_companions(tmp_path):
    tables = {"breed_train.csv": plain(dict([*TRAIN.items()][3:])), "breed_val.csv": plain(flat(3))}
    tree = {"images": TRAIN, "colour_val.csv": plain(flat(3, turn=1))} | tables
    assert counts(read(tmp_path, tree, "breed_train.csv")) == [9, 3]


def about_classes(header, value):
    return lines([header, *(f"{kind}/{n}.jpg,{value(kind, n)}" for kind in KINDS for n in range(4))])


CONTRADICTIONS = {
    "mixed": ("a.csv", about_classes("file,label", lambda kind, n: ("old", "young")[n % 2]), ["old", "young"]),
    "metadata": ("metadata.csv", about_classes("file_name,label", lambda kind, n: f"x{n % 2}"), ["x0", "x1"]),
    "any header": ("a.csv", about_classes("file,age", lambda kind, n: f"x{n % 2}"), ["x0", "x1"]),
    "coarser": (
        "a.csv",
        about_classes("file,label", lambda kind, n: "bird" if kind == "owl" else "pet"),
        ["bird", "pet"],
    ),
    "swapped": ("a.csv", about_classes("file,label", lambda kind, n: KINDS[KINDS.index(kind) - 1]), KINDS),
    "one row": (
        "a.csv",
        about_classes("file,label", lambda kind, n: "cat" if (kind, n) == ("dog", 0) else kind),
        KINDS,
    ),
}


@pytest.mark.parametrize("stray", [{}, {"test/z.jpg": "z"}, {"cover.jpg": "z"}], ids=["alone", "test", "cover"])
@pytest.mark.parametrize("case", CONTRADICTIONS)
def test_a_table_that_contradicts_the_folders_is_refused_whatever_lies_beside(case, stray, tmp_path):
    name, text, its_classes = CONTRADICTIONS[case]
    with pytest.raises(AlexNetError, match=f"--labels {tmp_path.as_posix()}/{name}.*--labels folders"):
        read(tmp_path, classes() | stray | {name: text})
    assert counts(read(tmp_path, {}, "folders")) == HELD_OUT
    by_table = read(tmp_path, {}, name)
    assert by_table.classes == its_classes
    assert {f"{file.folder[-3:]}/{file.name},{key}" for file, key in by_table.pool} == set(text.split()[1:])


def test_a_flag_for_the_validation_labels_settles_nothing_about_training(tmp_path):
    tree = {"train": classes(), "val": VAL, "mine.csv": plain(VAL), "a.csv": CONTRADICTIONS["mixed"][1]}
    with pytest.raises(AlexNetError, match=r"a\.csv and the folders disagree"):
        read(tmp_path, tree, "mine.csv")


def test_a_label_file_that_cannot_be_compared_with_the_folders_is_refused(tmp_path):
    with pytest.raises(AlexNetError, match=r"labels\.xlsx is a spreadsheet.*--labels folders"):
        read(tmp_path, classes() | {"labels.xlsx": b"PK"})
    assert counts(read(tmp_path, {}, "folders")) == HELD_OUT


def test_a_fact_that_is_no_class_contradicts_nothing(tmp_path):
    text = about_classes("file_name,photographer", lambda kind, n: f"other{n % 2}")
    assert counts(read(tmp_path, classes() | {"metadata.csv": text})) == HELD_OUT


@pytest.mark.parametrize("header", ["file,guess1,name1", "file,label,guess1"], ids=["predict", "eval"])
def test_our_own_predictions_never_become_labels(header, tmp_path):
    predictions = table(header, "test/{file},{kind},{kind}", VAL)
    assert counts(read(tmp_path, {"train": classes(), "test": VAL, "test_labels.csv": predictions})) == HELD_OUT
    with pytest.raises(AlexNetError, match="predictions, not labels"):
        read(tmp_path, {}, "test_labels.csv")


def test_numbers_mean_what_they_do_for_the_training_images(tmp_path):
    number = {"owl": 0, "cat": 1, "dog": 2}
    tree = {"train": classes(), "val": VAL, "classes.txt": lines(number)}
    with pytest.raises(AlexNetError, match=r"as they sort, or as .*classes.txt lists them"):
        read(tmp_path, tree | {"val.txt": lines(f"{name} {number[kind]}" for name, kind in VAL.items())})
    listed = lines(f"{kind}/{n}.jpg {number[kind]}" for kind in KINDS for n in range(4))
    assert counts(read(tmp_path, {"train.txt": listed})) == [12, 6]


@pytest.mark.parametrize("typed", ["Cat", "CAT", '"cat "', "cat.", "\uff43\uff41\uff54"])
def test_a_label_as_people_type_it_gives_the_clean_result(typed, tmp_path):
    clean = listing(read(tmp_path, TRAIN | {"a.csv": PLAIN}))
    assert listing(read(tmp_path, {"a.csv": PLAIN.replace("cat", typed, 1)})) == clean


def test_a_number_is_one_class_however_it_is_written(tmp_path):
    text = table("file,label", "{file},{id}").replace(",1\n", ",1.0\n", 1).replace(",2\n", ",02\n", 1)
    assert read(tmp_path, TRAIN | {"a.csv": text}).classes == ["0", "1", "2"]


@pytest.mark.parametrize("typed", ["N/A", "n/a", "#N/A", "NA", "NaN", "null", "", "?", "Unlabelled", "-1"])
def test_an_image_marked_as_having_no_label_is_left_out_and_counted(typed, tmp_path):
    source = read(tmp_path, TRAIN | {"a.csv": table("file,label", "{file},{id}").replace(",0\n", f",{typed}\n", 2)})
    assert (source.classes, len(source.pool)) == (["0", "1", "2"], 10)
    assert "Left out 2 image(s)" in said(source)


@pytest.mark.parametrize(
    "typed", ["cat|dog", "cat;yak", '"cat, dog"', "cat dog", "cat+Dog", "cat and dog", '"cat,yak"', "16 0"]
)
def test_several_labels_in_a_cell_are_refused(typed, tmp_path):
    with pytest.raises(AlexNetError, match="several labels in a cell"):
        read(tmp_path, TRAIN | {"a.csv": PLAIN.replace("owl", typed, 1)})


@pytest.mark.parametrize(
    "text", [PLAIN.replace("owl", "cat,dog", 1), PLAIN.replace("label", "tags").replace("owl", "haze primary")]
)
def test_so_are_unquoted_ones_and_tags(text, tmp_path):
    with pytest.raises(AlexNetError, match="has two labels"):
        read(tmp_path, TRAIN | {"a.csv": text})


def test_the_flag_makes_such_words_one_class(tmp_path):
    source = read(tmp_path, TRAIN | {"a.csv": PLAIN.replace("owl", "cat dog")}, columns=[None, "label"])
    assert source.classes == ["cat", "cat dog", "dog"]


def test_a_one_hot_column_may_be_called_train_or_unlabeled(tmp_path):
    images = {name: {"dog": "train", "owl": "Unlabeled"}.get(kind, kind) for name, kind in TRAIN.items()}
    folder = images | {"_classes.csv": one_hot(images, ["Unlabeled", "cat", "train"])}
    assert counts(read(tmp_path, {"train": folder, "valid": folder})) == [8, 8]


def test_a_class_may_have_several_words(tmp_path):
    text = PLAIN.replace("owl", "hot dog").replace("cat", '"tench, Tinca tinca"')
    assert read(tmp_path, TRAIN | {"a.csv": text}).classes == ["dog", "hot dog", "tench, Tinca tinca"]


def test_numbers_stay_the_classes_in_every_split(tmp_path):
    tables = {f"{s}.txt": table("", "{file} 1{id}", files) for s, files in {"train": TRAIN, "val": VAL}.items()}
    source = read(tmp_path, {"train": TRAIN, "val": VAL} | tables)
    assert source.classes == ["10", "11", "12"]
    assert [KINDS[int(key) - 10] for _, key in source.splits["val"]] == list(VAL.values())


IN_DOUBT = {
    "no header says": (table("file,a,b", "{file},{odd},{kind}"), [None, "b"]),
    "two headers say": (table("file,label,class", "{file},{odd},{kind}"), [None, "Class"]),
    "two may": (table("file,category,species", "{file},{odd},{kind}"), [None, "species"]),
    "no header at all": (table("", "{file},{odd},{kind}"), [None, "3"]),
    "two columns of files": (
        "left,right,label\n" + lines(f"{(n + 1) % 12:03}.jpg,{f},{k}" for n, (f, k) in enumerate(TRAIN.items())),
        ["right", None],
    ),
}


@pytest.mark.parametrize("labels", [None, "a.csv"])
@pytest.mark.parametrize("case", IN_DOUBT)
def test_a_doubt_is_refused_and_a_flag_settles_it(case, labels, tmp_path):
    text, columns = IN_DOUBT[case]
    with pytest.raises(AlexNetError, match=r"(?=.*--file-column)(?=.*--label-column)"):
        read(tmp_path, {"train": TRAIN, "a.csv": text}, labels)
    assert counts(read(tmp_path, {}, labels, columns)) == HELD_OUT
    with pytest.raises(AlexNetError, match="no column 'nothing' for --"):
        read(tmp_path, {}, labels, [column and "nothing" for column in columns])


REFUSED = {
    "only a fold": (table("file,fold", "{file},{odd}"), "Cannot tell which column"),
    "no labels": (table("file,fold,label", "{file},{odd},"), "'label' of .* is empty"),
    "many rows short": (plain(flat(8)), "no label for 4 of 12 images.*008.jpg"),
    "two in a list": (jsonl(TRAIN, lambda kind: [kind, "pet"]), "two labels, 'cat' and 'pet'"),
    "two ones": (one_hot(TRAIN).replace("1, 0, 0", "1, 0, 1", 1), "two labels, 'cat' and 'owl'"),
    "boxes": (jsonl(TRAIN, lambda kind: {"box": [1, 2], "class": kind}), "not classes"),
    "measurements": (table("file,target", "{file},0.{id}5"), "not classes"),
    "a broken line": (jsonl(TRAIN) + '{"file_name": ', "cannot be read as a table .*line 13"),
    "cp1252": (PLAIN.replace("cat", "carré").encode("cp1252"), "a.csv is not text in UTF-8"),
    "utf-16": (PLAIN.encode("utf-16"), "a.csv is not text in UTF-8"),
    "utf-16 without its mark": (PLAIN.encode("utf-16-le"), "does not name the images|but no class folders"),
}


@pytest.mark.parametrize("labels", [None, "a.csv"])
@pytest.mark.parametrize("case", REFUSED)
def test_nothing_is_guessed(case, labels, tmp_path):
    content, message = REFUSED[case]
    with pytest.raises(AlexNetError, match=message):
        read(tmp_path, {"images": TRAIN, "a.csv": content}, labels)


@pytest.mark.parametrize("labels", [None, "a.csv"])
def test_a_few_unlisted_photos_are_left_out_and_counted(labels, tmp_path):
    source = read(tmp_path, {"images": flat(13), "a.csv": PLAIN}, labels)
    assert counts(source) == HELD_OUT
    assert f"Left out 1 image(s) in {tmp_path.as_posix()}/images, which no table labels" in said(source)
    source = read(tmp_path / "b", {"train": classes(), "val": flat(13), "a.csv": with_paths(val=TRAIN)}, labels)
    assert counts(source) == [12, 12]
    assert "Left out 1 image(s)" in said(source)


def test_a_photos_own_side_file_is_not_blamed(tmp_path):
    with pytest.raises(AlexNetError, match="Cannot tell which column"):
        read(tmp_path, {"images": TRAIN | {"000.mat": "MATLAB"}, "images/z.csv": IN_DOUBT["no header says"][0]})


def test_a_name_that_two_folders_have_is_refused(tmp_path):
    with pytest.raises(AlexNetError, match=r"could be .*images_1/000.jpg or .*images_2/000.jpg"):
        read(tmp_path, {"images_1": TRAIN, "images_2": flat(turn=1), "a.csv": PLAIN})


def test_tables_that_disagree_are_refused(tmp_path):
    with pytest.raises(AlexNetError, match=r"a.csv and .*b.csv.*two labels.*--labels"):
        read(tmp_path, TRAIN | {"a.csv": PLAIN, "b.csv": plain(flat(12, turn=1))})
