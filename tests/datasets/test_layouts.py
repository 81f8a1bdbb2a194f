"""Directory layouts of commonly downloaded datasets."""

import pytest

from vgcn.datasets.load import load_dataset
from vgcn.datasets.samples import TEST, TRAIN, VAL


def make_pet_paths(*directories):
    return [
        f"{directory}/{name}/{name}{i}.png"
        for i, directory in enumerate(directories)
        for name in ("cat", "dog")
    ]


def load_labels_and_splits(root):
    data = load_dataset(root)
    splits = [None] * len(data) if data.splits is None else data.splits.tolist()
    return dict(
        zip((p.stem for p in data.images), zip(data.targets, splits, strict=False), strict=False)
    )


@pytest.mark.parametrize("wrapper", ["", "archive/Pets v2/"])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train_Data", "TestData"),
        ("train set", "testset"),
        ("training_set/training_set", "test_set"),
        ("train/images", "test/images"),
        ("ISIC_2019_Training_Input", "ISIC_2019_Test_Input"),
        ("train", "pets_test"),
        ("train_data/train", "train_data/test"),
    ],
)
def test_split_name_variants(make_tree, caplog, wrapper, train, test):
    assert load_labels_and_splits(make_tree(*make_pet_paths(wrapper + train, wrapper + test))) == {
        "cat0": ("cat", TRAIN),
        "dog0": ("dog", TRAIN),
        "cat1": ("cat", TEST),
        "dog1": ("dog", TEST),
    }
    assert not caplog.messages


@pytest.mark.parametrize(
    ("directories", "extra_files"),
    [
        (["PetImages"], ["README.txt"]),
        (["pets/pets"], ["pets/pets/cover.png"]),
        (["Images"], ["Annotation/cat/a.xml"]),
        (["Original Images", "Augmented Images"], []),
        (["batch0", "batch1"], []),
    ],
)
def test_wrappers_are_not_classes(make_tree, directories, extra_files):
    data = load_dataset(make_tree(*make_pet_paths(*directories), *extra_files))
    assert (data.classes, len(data), data.groups) == (("cat", "dog"), 2 * len(directories), None)


@pytest.mark.parametrize(
    ("train", "unlabelled"),
    [
        ("train", "test"),
        ("train", "test1/test1"),
        ("train", "test/unknown"),
        ("train", "val/images"),
        ("training_set", "single_prediction"),
        ("seg_train/seg_train", "seg_pred/seg_pred"),
        ("asl_train/asl_train", "asl_test/asl_test"),
    ],
)
def test_unlabelled_split_is_skipped(make_tree, caplog, train, unlabelled):
    root = make_tree(*make_pet_paths(train), f"{unlabelled}/1.png")
    assert load_labels_and_splits(root) == {"cat0": ("cat", None), "dog0": ("dog", None)}
    directory = root / unlabelled.split("/")[0]
    assert caplog.messages == [f"Skipped {directory}: its 1 image(s) have no labels."]


@pytest.mark.parametrize("layout", ["{}/a.png", "zip/{}/a.png", "train/{}/a.png", "{}/train/a.png"])
@pytest.mark.parametrize(
    "classes",
    [
        "bus freight_train test_tube train",
        "freight_train test_tube",
        "freight_train passenger_train",
        "invalid valid",
        "mask no_mask",
        "cooked raw",
        "bottles labels train",
    ],
)
def test_class_names_containing_keywords(make_tree, layout, classes):
    data = load_dataset(make_tree(*map(layout.format, classes.split())))
    assert (data.classes, data.splits) == (tuple(classes.split()), None)


def test_single_class_split_is_not_unwrapped(make_tree):
    samples = load_labels_and_splits(
        make_tree(*make_pet_paths("train"), "test/cat/p1/a.png", "test/cat/p2/b.png")
    )
    assert samples["a"] == samples["b"] == ("cat", TEST)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train_images test_images", "outside class directories"),
        ("batch0 batch1", "generic container names"),
        ("fold1/train/cat fold2/train/cat", "generic container names"),
        ("cat_train cat_test dog_train dog_test", "mix classes with splits"),
        ("train test extra", "are split names"),
        ("seg_train/cat seg_test/cat extra/cat", "beside 'extra'"),
        ("cat dog pets/cat pets/dog", "repeats the class directories"),
    ],
)
def test_ambiguous_class_layout_is_rejected(make_tree, directories, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(make_tree(*(f"{directory}/a.png" for directory in directories.split())))


@pytest.mark.parametrize(
    "files",
    [
        "images/a.jpg masks/a.png",
        "Tile1/images/a.jpg Tile1/masks/a.png Tile2/images/a.jpg Tile2/masks/a.png",
        "images/train/a.jpg annotations/train/a.png",
        "train/img/a.jpg train/gt/a.png",
        "train/images/a.jpg train/labels/a.txt",
        "train/a.png train_labels/a_L.png",
        "JPEGImages/a.jpg SegmentationClass/a.png",
        "ISIC_Training_Input/a.jpg ISIC_Training_GroundTruth/a.png",
        "scene/a.jpg scene/mask/a.png",
    ],
)
def test_masks_are_not_classes(make_tree, files):
    with pytest.raises(ValueError, match=r"images and their masks.*VGCNSegmenter"):
        load_dataset(make_tree(*files.split()))


def test_competition_layout(make_tree, caplog):
    root = make_tree(
        "train_images/1.png",
        "train_images/2.png",
        "test_images/1.png",
        "train.csv=id_code,diagnosis\n1,cat\n2,dog",
        "test.csv=id_code\n1",
        "sample_submission.csv=id_code,diagnosis\n1,cat",
    )
    assert load_labels_and_splits(root) == {"1": ("cat", None), "2": ("dog", None)}
    assert caplog.messages == [
        f"Read the labels from {root / 'train.csv'}.",
        f"Skipped 1 image(s) without a label, such as {root / 'test_images/1.png'}.",
    ]


@pytest.mark.parametrize("table", ["metadata.csv", "meta/labels.csv"])
@pytest.mark.parametrize(
    "directories", ["batch0 batch1", "HAM_part_1 HAM_part_2", "siteA siteB", ". ."]
)
def test_table_labels_non_class_directories(make_tree, directories, table):
    files = [
        f"zip/{directory}/{name}.png"
        for directory, name in zip(directories.split(), "ab", strict=False)
    ]
    root = make_tree(*files, f"zip/{table}=file_name,label\na.png,cat\nb.png,dog")
    assert load_labels_and_splits(root) == {"a": ("cat", None), "b": ("dog", None)}


@pytest.mark.parametrize(
    "tables",
    [
        ["train/metadata.csv=file_name,label\na.png,cat", "valid/metadata.csv=file,label\nb,dog"],
        ["train/_classes.csv=filename, cat, dog\na.png, 1, 0", "valid/x.csv=id,cat,dog\nb,0,1"],
        ['train/metadata.jsonl={"file_name": "a.png", "label": "cat"}', "val.csv=id,dx\nb,dog"],
        ["metadata.csv=file_name,label\ntrain/a.png,cat\nvalid/b.png,dog"],
    ],
)
def test_tables_for_splits(make_tree, tables):
    root = make_tree("train/a.png", "valid/b.png", *tables)
    assert load_labels_and_splits(root) == {"a": ("cat", TRAIN), "b": ("dog", VAL)}


@pytest.mark.parametrize(
    "table",
    [
        "split.csv=path,label,split,fingerprint\ncat/0.png,dog,test,0x1",
        "out.csv=path,label,confidence\ncat/0.png,dog,0.9",
        "sample_submission.csv=id,label\n0,dog",
        "classes.csv=id,label\n0,cat\n1,dog",
        "sizes.csv=path,width,height\ncat/0.png,3,4",
        "old.csv=path,label\ngone.png,bird",
        "some.csv=path,label\ncat/0.png,cat",
        'notes.csv=my "notes',
    ],
)
def test_unrelated_tables_are_ignored(make_tree, table):
    data = load_dataset(make_tree("cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png", table))
    assert (data.targets.tolist(), data.splits) == (["cat", "cat", "dog", "dog"], None)


def test_consistent_table_adds_groups(make_tree):
    root = make_tree(
        *make_pet_paths("train", "test"),
        "list.csv=id,label,site\ndog1,1,z\ncat0,0,w\ndog0,1,x\ncat1,0,y",
    )
    data = load_dataset(root, group="site")
    assert (data.classes, data.groups.tolist()) == (("cat", "dog"), list("yzwx"))
    assert data.splits.tolist() == [TEST, TEST, TRAIN, TRAIN]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            ["a.csv=id,label\ncat0,dog\ndog0,cat"],
            r"a\.csv and the class directories disagree.*cat0",
        ),
        (["a.csv=id,label\ncat0,old\ndog0,old"], "disagree.*To use the table"),
        (["a.csv=id,label\ncat0,cat", "b.csv=id,label\ncat0,cat"], r"several.*a\.csv.*b\.csv"),
        (["train.csv=id,label\ncat0,cat", "test.csv=id,label\ncat0,dog"], "one label in"),
        (["train.csv=id,label\ncat0,cat", "test.csv=id,label\ndog0,Cat"], "Use the same spelling"),
        (['a.csv=id,label\ncat0,"cat\ndog0,dog'], "line 2: a quote"),
    ],
)
def test_conflicting_label_sources_are_rejected(make_tree, tables, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(make_tree(*make_pet_paths("."), *tables))
