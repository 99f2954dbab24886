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
        ("user,item\na,b\n\ufeffuser,item\n", {}, "the header is repeated"),
        (CSV + "NA,3,4,0\nNULL,3,4,0\n", {}, "'NULL', which looks like"),
        ("user;item;count\n" + "1;2;980\n" * 60 + "1;3;1.234\n", {"min_rating": 2}, "'1.234'"),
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


@pytest.mark.parametrize(
    "content",
    [
        "session_id,user,item\n9,1,5\n9,100000,6\n",
        "session,username,item\n9,1,5\n9,100000,6\n",
        "session,artist_id,track\n1,9,5\n100000,9,6\n",
        "user,item\n1,5\n1e+05,6\n",
        "\ufeff1,5\n\ufeff100000,6\n",
        '"user", "item"\n"1", "5"\n"100000", "6"\n',
        '"user" "item"\n"1" 1 5\n"2" 100000 6\n',
        "   1.0000000e+00   5.0000000e+00\r\n   1.0000000e+05   6.0000000e+00\r\n",
        'user,item,review\n1,5,"A ""fine""\nfilm"\n100000,6,"Weird Al" on 12"\n',
        '"Open title\n\nuser,item,rating\n1,5,"4"\n100000,6,"4"',
        "1\t5:\nnobody\t\n100000\t6,1\n",
    ],
)
def test_files_as_other_programs_save_them(read, content):
    assert pairs(read(content)) == [(1, 5), (100000, 6)]


@pytest.mark.parametrize("last", ["fine", '"Great'])
def test_an_unclosed_quote_swallows_no_rows(read, tmp_path, last):
    with pytest.raises(ValueError, match=r"the quote on line 2 is not closed.*quoting=3"):
        read(f'user\titem\treview\n1\t5\t"Great\n2\t6\tfine\n3\t7\t{last}\n')
    frame = pd.read_csv(tmp_path / "a.csv", sep="\t", quoting=3)
    assert pairs(wb.read_interactions(frame)) == [(1, 5), (2, 6), (3, 7)]


@pytest.mark.parametrize("form", ["spotify:track:{}", "https://shop.example/{}", "1,2,{}"])
def test_ids_with_colons_or_commas_are_not_dsstne_lists(read, form):
    items = [form.format(3), form.format(4)]
    content = f"1\t{items[0]}\n2\t{items[1]}\n"
    with pytest.raises(ValueError, match="user="):
        read(content)
    assert pairs(read(content, user=0, item=1)) == [(1, items[0]), (2, items[1])]


def test_what_pandas_adds_is_not_data(read):
    frame = pd.DataFrame([[7, 31], [7, 32], [8, 31], [9, 40]])
    with pytest.raises(ValueError, match="numbers the rows, pass user=1, item=2"):
        read(frame.to_csv(header=False))
    with pytest.raises(ValueError, match='if names, user="0"'):
        read(frame.to_csv(index=False))
    expected = [*frame.itertuples(index=False, name=None)]
    assert pairs(read(frame.to_csv(header=False), user=1, item=2)) == expected
    assert pairs(read(frame.to_csv(index=False), user="0", item="1")) == expected
    assert len(read("1,31,4\n2,32,5\n3,31,2.5\n4,40,1\n").users) == 4  # a rating each


def test_lists_in_a_frame_are_refused():
    with pytest.raises(ValueError, match=r"holds lists.*explode"):
        wb.read_interactions(pd.DataFrame({"user": [1, 2], "item": [[5, 6], [7]]}))


@pytest.mark.parametrize("mark", ", ")
def test_libsvms_pairs_are_not_taken_for_dsstnes(mark, tmp_path):
    (path := tmp_path / "lists.tsv").write_text(f"1\t25:3{mark}8:2.5\n2\t13:1\n3\t8:4{mark}9:1\n")
    with pytest.raises(ValueError, match="item:value pairs"):
        wb.read_interactions(path)
