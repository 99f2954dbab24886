import numpy as np
import pandas as pd
import pytest

import workbench as wb

ROWS = "10,5,4.5,99\n2,31,2.5,98\n2,5,4,97\n2,31,5,96\n7,8,1,95\n"
CSV = "userId,movieId,rating,timestamp\n" + ROWS
FILES = {
    "ratings.csv": CSV,
    "u.data": ROWS.replace(",", "\t"),
    "trailing.data": ROWS.replace("\n", ",\n"),
    "ratings.dat": ROWS.replace(",", "::"),
    "dsstne.txt": "10\t5,4.5:\n\n2\t31,2.5::5,4\n7\t8,1\n2\t31,5\n",
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "german.csv": CSV.replace(",", ";").replace(".", ","),
    "title.csv": "Ratings of May,,,\n\n" + CSV,
    "blanks.csv": CSV.replace("\n7", "\n\n  \n7") + ",,,\n",
    "spaces.csv": CSV.replace(",", ", ").replace("userId", "User ID"),
    "reversed.csv": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CSV.split()),
    "points.csv": CSV.replace("\n2,", "\n2.0,"),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        return wb.read_interactions(tmp_path / name, **options)

    return write_and_read


def pairs(data):
    assert data.matrix.has_canonical_format and (data.matrix.data == 1).all()
    assert (data.matrix.dtype, data.matrix.indices.dtype) == (np.float32, np.int32)
    rows, columns = data.matrix.nonzero()
    return list(zip(data.users[rows], data.items[columns]))


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_pairs(read, name):
    assert pairs(read(FILES[name], name)) == [(2, 5), (2, 31), (7, 8), (10, 5)]
    assert pairs(read(FILES[name], name, min_rating=4.5)) == [(2, 31), (10, 5)]


def test_filters_apply_after_merging_and_drop_unused_ids(read):
    data = read(CSV, min_rating=2, min_per_user=2)
    assert (data.users.tolist(), data.items.tolist()) == ([2], [5, 31])
    with pytest.raises(ValueError, match="no interactions are left"):
        read(CSV, min_per_user=3)


def test_ids_that_are_not_plain_numbers_stay_text(read):
    data = read('user,item\nNA,007\n"Zoë, B",7\nNA,1.10\nNA,1.1\n')
    assert pairs(data) == [("NA", "007"), ("NA", "1.1"), ("NA", "1.10"), ("Zoë, B", "7")]
    assert pairs(read("user,item\nZo\u00eb,1\nZoe\u0308,2\n")) == [("Zoë", 1), ("Zoë", 2)]
    assert pairs(read(f"user,item\n{2**63 - 1},{2**64}\n,\n")) == [(2**63 - 1, str(2**64))]


def test_frames_and_parquet_keep_their_ids(tmp_path):
    frame = pd.DataFrame({"user": ["2", "10", "2"], "item": [3, 4, 3], "rating": [1, 5, 2]})
    frame.set_index("user").to_parquet(tmp_path / "a.parquet")
    for source in (frame, frame.astype("category"), tmp_path / "a.parquet"):
        assert pairs(wb.read_interactions(source)) == [("10", 4), ("2", 3)]
        assert pairs(wb.read_interactions(source, min_rating=3)) == [("10", 4)]


def test_choosing_columns(read):
    assert pairs(read("what,who\nx,a\n", user="who", item="what")) == [("a", "x")]
    assert pairs(read("x,a\ny,b\n", user=1, item=0)) == [("a", "x"), ("b", "y")]
    assert pairs(read("what,who\n1,2\n", user=1, item=0)) == [(2, 1)]
    assert pairs(read("1,2,9,0\n3,4,0,9\n", min_rating=5, rating=3)) == [(3, 4)]


def test_dsstne_lines_without_a_tab_are_reported(read):
    with pytest.warns(UserWarning, match="skipped line 2"):
        assert pairs(read("x\ta:b\noops\n")) == [("x", "a"), ("x", "b")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "a.csv: the file is empty"),
        ("who,what\na,b\n", {}, "no user column among 'who', 'what'"),
        (CSV, {"item": "film"}, "no column 'film'"),
        ("user,item\n1,2\n", {"min_rating": 3}, "no rating column"),
        ("user,item\n1,2\n3,\n", {}, "item is missing in data row 2"),
        (CSV + CSV, {}, "the header is repeated"),
        (CSV + "Total,80,17,0\n", {}, "'Total', which looks like a total"),
        (CSV.replace("\n7,", "\nNULL,"), {}, "'NULL', which looks like"),
        ("user,item\n1,9.78044E+12\n", {}, "rounded by a spreadsheet"),
        ("user;item\n1;2\n1.000;3\n", {}, "'1.000'; export it with no thousands separator"),
        ("0,1,2\n7,8,5\n", {}, "if row 1 is data, pass user=0, item=1"),
        ("0,1,0,1,1\n1,0,0,0,1\n", {}, "no user column"),
        ("u1\tGodfather, The\nu2\tAlien: Covenant\n", {}, "no user column"),
        (CSV + "1,2\n", {}, "Expected 4 columns, got 2"),
        (CSV.replace("2.5", ""), {"min_rating": 3}, "rating is missing in data row 2"),
        (CSV.replace("2.5", "good"), {"min_rating": 3}, "'good', which is not a number"),
    ],
)
def test_bad_files_name_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)
