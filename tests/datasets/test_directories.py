import pytest

from vgcn.datasets.directories import find_images
from vgcn.datasets.load import load_dataset
from vgcn.datasets.samples import TEST, TRAIN, VAL


def test_find_images_expands_directories_and_keeps_files(make_tree):
    ignored_names = [
        ".DS_Store",
        "Thumbs.db",
        "._a.png",
        "__MACOSX/a.png",
        ".git/a.png",
        "notes.txt",
    ]
    root = make_tree("z.JPG", "a b/é.Tiff", "b.png", "c.heic", *ignored_names)
    expected = ["gone.xyz", "a b/é.Tiff", "b.png", "c.heic", "z.JPG"]
    assert find_images([root / "gone.xyz", str(root)]) == [root / name for name in expected]


def test_symlinks_are_followed_except_cycles(make_tree):
    root = make_tree("data/a.png", "elsewhere/b.png")
    (root / "data/link").symlink_to(root / "elsewhere")
    (root / "data/loop").symlink_to(root / "data")
    assert find_images(root / "data") == [root / "data/a.png", root / "data/link/b.png"]


def test_directory_per_class(make_tree):
    root = make_tree(
        "10/a.png", "9/b.png", "9/c.png", "cafe\u0301/d.png", "train/e.png", "cover.png"
    )
    data = load_dataset(root)
    assert [path.stem for path in data.images] == list("abcde")
    assert data.classes == ("9", "10", "caf\u00e9", "train")
    assert data.y.tolist() == [1, 0, 0, 2, 3]
    assert (data.splits, data.groups, data.grouped_by) == (None, None, None)


@pytest.mark.parametrize("layout", ["{split}/{label}/a.png", "{label}/{split}/a.png"])
def test_split_directories(make_tree, layout):
    pairs = [("Train", "cat"), ("Train", "dog"), ("valid", "cat"), ("test", "dog")]
    data = load_dataset(make_tree(*(layout.format(split=s, label=c) for s, c in pairs)))
    assert data.classes == ("cat", "dog")
    actual = set(zip(data.splits.tolist(), data.y.tolist(), strict=True))
    assert actual == {(TRAIN, 0), (TRAIN, 1), (VAL, 0), (TEST, 1)}
    assert data.groups is None


def test_training_only_dataset_has_no_splits(make_tree):
    data = load_dataset(make_tree("train/cat/a.png"))
    assert (data.classes, data.splits) == (("cat",), None)


@pytest.mark.parametrize("prefix", ["", "tiles/"])
def test_subdirectories_define_groups_across_classes(make_tree, prefix):
    names = ["ill/{}p1/x/a.png", "ill/{}p2/b.png", "well/{}p1/c.png", "well/{}z.png"]
    data = load_dataset(make_tree(*(name.format(prefix) for name in names)))
    assert data.groups.tolist() == ["p1", "p2", "p1", str(data.images[3])]
    assert data.grouped_by == "subfolder"


def test_single_subdirectory_per_class_defines_no_groups(make_tree):
    assert load_dataset(make_tree("cat/images/a.png", "dog/photos/b.png")).groups is None


@pytest.mark.parametrize(("pattern", "groups"), [(r"s(\d)", "1 2"), (r"s\d", "s1 s2")])
def test_group_pattern(make_tree, pattern, groups):
    data = load_dataset(make_tree("a/s9/x_s1.png", "a/s8b/x.txt", "b/y_s2.png"), group=pattern)
    assert (data.groups.tolist(), data.grouped_by) == (groups.split(), f"pattern {pattern}")


@pytest.mark.parametrize(
    ("names", "group", "message"),
    [
        ([], None, "contains no images"),
        (["cat/a.png", "dog/notes.txt"], None, "dog contains no images"),
        (["a.png"], None, "outside class directories"),
        (
            ["train/cat/a.png", "test/cat/a.png", "test/b.png"],
            None,
            "test has images outside class directories",
        ),
        (["train/cat/a.png", "extra/b.png"], None, "'train' beside 'extra'"),
        (["cat/a1.png", "cat/b.png"], r"\d", r"does not match.*b\.png"),
        (["cat/a1.png", "cat/a2.png"], "a", "one group"),
        (["cat/a.png"], "(", "not a regular expression"),
    ],
)
def test_invalid_directory(make_tree, names, group, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(make_tree(*names), group=group)


@pytest.mark.parametrize(
    "marker_file", ["model.safetensors", "checkpoint-a.safetensors", ".vgcn-lock"]
)
@pytest.mark.parametrize("run", ["run", "runs/first", "cat/run"])
def test_nested_run_directory_is_skipped(make_tree, caplog, run, marker_file):
    root = make_tree(
        "cat/a.png", "dog/b.png", f"{run}/{marker_file}", f"{run}/plots/c.png", marker_file
    )
    assert load_dataset(root).images == [root / "cat/a.png", root / "dog/b.png"]
    assert caplog.messages == [f"Skipped the vgcn run directory {root / run}."]
    assert len(find_images(root)) == 2


@pytest.mark.parametrize(
    "variant", ["augmented", "Aug_Images", "rotated_90", "flipped", "resized2"]
)
def test_variant_directories_are_not_groups(make_tree, variant):
    names = [
        f"{label}/{subdirectory}/a.png"
        for label in ("bus", "train")
        for subdirectory in ("raw", variant)
    ]
    data = load_dataset(make_tree(*names))
    assert (data.classes, data.groups) == (("bus", "train"), None)


def test_groups_are_inferred_inside_variant_directories(make_tree):
    names = ["a/aug/p1/x.png", "a/original/p1/x.png", "a/original/p2/x.png", "b/p2_flipped/x.png"]
    assert load_dataset(make_tree(*names)).groups.tolist() == ["p1", "p1", "p2", "p2"]
