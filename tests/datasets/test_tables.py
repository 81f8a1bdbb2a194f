import pytest

from vgcn.datasets.load import load_dataset
from vgcn.datasets.samples import TEST, TRAIN


@pytest.fixture
def load_table(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a1.png", "b 2.png"):
        (tmp_path / "img" / name).touch()

    def write_and_load(text, group=None, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return load_dataset(tmp_path / "list.csv", group=group)

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a1.png,thé\nimg/b 2.png,NA",
        "\ufeffFile Name;Class\r\nimg\\a1.png;thé\r\nimg\\b 2.png;NA\r\n;\r\n",
        "My images\n\n\tlabel\timage_path\n0\tthe\u0301\timg/a1.png\n\n1\tNA\timg/b 2.png\n",
        'sep=,\r"path", "label",\r"img/a1.png", "thé",\r img/b 2.png ,NA ,\r',
    ],
)
def test_spreadsheet_dialects(load_table, tmp_path, text):
    data = load_table(text)
    assert data.images == [tmp_path / "img/a1.png", tmp_path / "img/b 2.png"]
    assert (data.classes, data.y.tolist()) == (("NA", "th\u00e9"), [1, 0])
    assert (data.splits, data.groups) == (None, None)


@pytest.mark.parametrize(("file_name", "cell"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_accents_in_paths(load_table, tmp_path, file_name, cell):
    (tmp_path / file_name).touch()
    assert load_table(f"path,label\n{cell},a").images[0].samefile(tmp_path / file_name)


@pytest.mark.parametrize(
    ("group", "groups", "grouped_by"),
    [
        (None, ["07", "7"], "column Patient"),
        ("site", ["x", "y"], "column Site"),
        (r"\d", ["1", "2"], r"pattern \d"),
    ],
)
def test_splits_and_groups(load_table, group, groups, grouped_by):
    header = "path,label,split,slide,Patient,Site\n"
    data = load_table(header + "img/a1.png,a,Test,s,07,x\nimg/b 2.png,a,train,t,7,y", group)
    assert data.splits.tolist() == [TEST, TRAIN]
    assert (data.groups.tolist(), data.grouped_by) == (groups, grouped_by)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no header"),
        ("img/a1.png,cat", {}, "no header"),
        ("path,label\n", {}, "lists no images"),
        ("path,label\nimg/a1.png,a\n\ngone.png,a", {}, r"line 4: there is no file .*gone\.png"),
        ("path,label\nimg/a1.png", {}, "line 2: 'label' is empty"),
        ("path,label\nimg/a1.png,a,b", {}, "line 2: the row has more cells"),
        ("path,label\nimg/a1.png,a\nimg/a1.png,b", {}, "line 3: .* another label on line 2"),
        ("path,label\nimg/a1.png,cat\nimg/b 2.png,Cat", {}, "line 3: 'Cat' looks like 'cat'"),
        ("path,label,slide\nimg/a1.png,a,7\nimg/b 2.png,A,7.0", {}, "'7.0' looks like '7'"),
        ("path,label,split\nimg/a1.png,a,1", {}, "line 2: '1' is not a split"),
        ("path,label\nimg/a1.png,a", {"group": "site"}, "no column 'site', only path, label"),
        ("id,dx,target\na1,a,0", {}, "several columns .*: dx, target"),
        ("id,target\na1,0.37", {}, "line 2: .* measurement"),
        ("id,a,b\na1,1,0\nb 2,1,1", {}, "line 3: a and b are each 1"),
        ("id,a,b\na1,1,0\nb 2,0,1\nb 2,#N/A,1", {}, "line 4: 'a' is '#N/A'"),
        ("id,a,b\na1,1,0\nb 2,0,0", {}, "line 3: no class is 1"),
        ('path,label,note\nimg/a1.png,a,"so\nimg/b 2.png,b,\n', {}, "line 2: a quote"),
        ('path,label,note\nimg/a1.png,a,\nimg/b 2.png,b,"so', {}, "line 3: a quote"),
        ('path,label,note\nimg/a1.png,a,"so\nimg/b 2.png,b,"x"', {}, "line 2: a quote"),
        ('path,label,note\nimg/a1.png,a,"so\nimg/b 2.png,b,5"', {}, "line 2: a quote"),
        ('id,label,note\na1,a,"so\nb2,b,5"', {}, "line 2: a quote"),
        pytest.param('id,label\na1,"a\n' + "b2,b\n" * 40_000, {}, "line 2: a quote", id="long"),
        ("path,label\nimg/a1.png,thé", {"encoding": "cp1252"}, "CSV UTF-8"),
    ],
)
def test_invalid_table(load_table, text, options, message):
    with pytest.raises(ValueError, match=rf"list\.csv.*{message}"):
        load_table(text, **options)


@pytest.mark.parametrize(
    "text",
    [
        "id,label\na1,x\nb 2,y",
        "image_id,dx,age\nimg/a1,x,3\nb 2.png,y,4",
        "id,file,breed,label\n7,a1,p,x\n8,b 2,q,y",
        "image,y,x,UNK,age\na1,0.0,1.0E+00,0.0,31\nb 2,1.0,0.0,0.0,1",
        "filename; x; y\na1.png; TRUE; FALSE\nb 2.png; ; 1,0",
        'path,label,note\nimg/a1.png,x,"two lines,\nand, so, on"\nimg/b 2.png,y,"big" one',
    ],
)
def test_image_id_and_label_column_formats(load_table, tmp_path, text):
    data = load_table(text)
    assert data.images == [tmp_path / "img/a1.png", tmp_path / "img/b 2.png"]
    assert (data.classes, data.y.tolist()) == (("x", "y"), [0, 1])


def test_ambiguous_id_is_resolved_by_split_or_table_name(make_tree):
    plain_table, split_table = "id,label\n1,a", "id,label,split\n1,a,test"
    root = make_tree(
        "train/1.png", "test/1.png", f"trainLabels.csv={plain_table}", f"all.csv={plain_table}"
    )
    make_tree(f"split.csv={split_table}")
    assert load_dataset(root / "trainLabels.csv").images == [root / "train/1.png"]
    assert load_dataset(root / "split.csv").images == [root / "test/1.png"]
    with pytest.raises(ValueError, match=r"all\.csv, line 2: '1' could be .*test.* or .*train"):
        load_dataset(root / "all.csv")
