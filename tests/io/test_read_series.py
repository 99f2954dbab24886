import re

import numpy as np
import pandas as pd
import pytest

import workbench as wb

VALUES = np.array([[0.5, -1.25, 3.0], [2.5, 0.125, -4.0], [7.0, 8.5, 9.75]])
RAGGED = [[1.5, np.nan, 3.0], [4.5, 5.0, np.nan]]
WIDE = "id,label,t0,t1,t2\n007,a,0.5,-1.25,3\n7,b,2.5,0.125,-4\n10,a,7,8.5,9.75\n"
ARFF_HEAD = "% note\n@RELATION r\n" + "".join(f"@attribute att{i} numeric\n" for i in range(3))


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode())
        return wb.read_series(tmp_path / name, **options)

    return write_and_read


def check(series, values=VALUES, labels=None, ids=None):
    np.testing.assert_array_equal(series.values, values)
    assert (None if series.labels is None else series.labels.tolist()) == labels
    assert (None if series.ids is None else series.ids.tolist()) == ids


def lines(template, separator=","):
    return "".join(
        template.format(label=label, row=row, values=separator.join(map(str, VALUES[row]))) + "\n"
        for row, label in enumerate([1, 2, 1])
    )


LABELLED = {
    "ucr.tsv": lines("{label}\t{values}", "\t"),
    "spaces.txt": lines("   {label}.0000000e+00  {values}", "   "),
    "commas.txt": lines("{label},{values}"),
    "bare.csv": lines("{label},{values}"),
    "last.csv": "0,1,2,Class\n" + lines("{values},{label}"),
    "unusual.csv": "kind,t0,t1,t2\n" + lines("{label},{values}"),
    "plain.ts": "#é\n%\n@CLASSLABEL True 1 2\n@problemName x\n@DATA\n" + lines("{values}:{label}"),
    "plain.arff": ARFF_HEAD + "@attribute att3 {1,2}\n@data\n" + lines("{values},{label}"),
}


@pytest.mark.parametrize("name", LABELLED)
def test_labels_are_never_read_as_samples(read, name, capsys):
    series = read(name, LABELLED[name])
    check(series, labels=[1, 2, 1])
    assert series.values.dtype == np.float32
    assert "3 series of length 3, float32; labels from column" in capsys.readouterr().out


@pytest.mark.parametrize("header", [",0,1,2\n", "id,400.5,401,403\n", "patient,a,b,c\n", ""])
def test_numeric_ids_are_never_read_as_samples(read, header):
    check(read("a.csv", header + lines("{row},{values}")), ids=[0, 1, 2])


@pytest.mark.parametrize("header", ["0,1,2\n", "1990,1995,2000\n", "# a,b,c\n", ""])
def test_values_alone(read, header):
    check(read("a.csv", header + lines("{values}")))


SPELLINGS = {
    "bom and crlf": "\ufeff" + WIDE.replace("\n", "\r\n"),
    "old mac": WIDE.replace("\n", "\r"),
    "decimal commas": WIDE.replace(",", ";").replace(".", ","),
    "title": "Export of May,,,,\nRows,3\n\n" + WIDE,
    "blank rows": WIDE.replace("\n7", "\n\n  \n7") + ",,,,\n\n",
    "spaces": WIDE.replace(",", ", "),
    "trailing separator": WIDE.replace("\n", ",\n"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in WIDE.split()),
    "remarks": WIDE.replace("\n", ",checked\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spreadsheet_spellings(read, spelling):
    check(read("a.CSV", SPELLINGS[spelling]), labels=["a", "b", "a"], ids=["007", "7", "10"])


def test_ids_that_look_like_gaps_stay_text(read):
    check(
        read("a.csv", "id,a,b\nNA,1,NA\nnull,?,2\n"), [[1, np.nan], [np.nan, 2]], ids=["NA", "null"]
    )


def test_overrides(read):
    ucr = LABELLED["ucr.tsv"]
    check(read("a.tsv", ucr, labels=None), np.c_[[1, 2, 1], VALUES])
    check(read("a.tsv", ucr, labels=None, ids=0), ids=[1, 2, 1])
    check(read("a.ts", LABELLED["plain.ts"], labels=None))
    check(read("a.csv", WIDE, labels="ID", ids=None), labels=["007", "7", "10"])
    check(read("a.csv", WIDE, labels=None, ids=None, columns=["t2", 2]), VALUES[:, [2, 0]])
    check(read("a.csv", lines("{values}"), transpose=True), VALUES.T, ids=[0, 1, 2])
    check(read("a.csv", "0,1,2\n3,4,5\n", header=False, labels=None), [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "1\t1.5\tNaN\t3\n2\t4.5\t5\tNaN\n"),
        ("a.ts", "@classLabel true 1 2\n@data\n1.5,?,3:1\n4.5,5:2\n"),
        ("a.arff", ARFF_HEAD + "@attribute target {1,2}\n@data\n1.5,?,3,1\n4.5,5,?,2\n"),
    ],
)
def test_gaps_and_padding(read, name, content):
    series = read(name, content)
    check(series, RAGGED, labels=[1, 2])
    assert series.lengths.tolist() == [3, 2]


def test_a_short_first_row_is_data(read):
    series = read("a.txt", "1 0.5\n" + "2 1.5 2.5 3.5 4.5 5.5\n" * 3)
    assert series.lengths.tolist() == [1, 5, 5, 5]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ts", "@classLabel true up\n@data\n1,2:3,4:up\n"),
        (
            "stamped.ts",
            "@timeStamps true\n@classLabel true up\n@data\n"
            "(2007-01-01 00:00:00,1),(2007-01-01 00:01:00,2):(0,3),(1,4):up\n",
        ),
        (
            "a.arff",
            "@attribute case relational\n@attribute att0 numeric\n@attribute att1 numeric\n"
            "@end case\n@attribute activity {up}\n@data\n'1,2\\n3,4',up\n",
        ),
    ],
)
def test_channels(read, name, content):
    check(read(name, content), [[[1, 2], [3, 4]]], labels=["up"])


@pytest.mark.parametrize("start", ["Time (s),{}\n0.{{row}},", "when,{}\n2024-01-31 10:0{{row}},"])
def test_sensor_export_has_a_series_per_column(read, start):
    head, time = start.format("temp1,temp2,wind").split("\n")
    series = read("a.csv", head + "\n" + lines(time + "{values}"))
    check(series, VALUES.T, ids=["temp1", "temp2", "wind"])


def test_a_single_column_is_one_series(read):
    check(read("a.csv", "0.5\n1.5\n2\n"), [[0.5, 1.5, 2]], ids=[0])
    check(read("a.csv", 'kg\n0.5\n""\n\n2\n'), [[0.5, np.nan, 2]], ids=["kg"])


@pytest.mark.parametrize(
    "header", ["id,time,value", "item_id,timestamp,target", "store,week,sales", "subject,day,y"]
)
def test_long_tables(read, header):
    rows = ["a,2,1.5", "b,1,2.5", "a,1,0.5", "b,2,3.5"]
    indexed = [f"{number},{row}" for number, row in enumerate(rows)]
    for content in ([header, *rows], [f",{header}", *indexed]):
        check(read("a.csv", "\n".join(content)), [[0.5, 1.5], [2.5, 3.5]], ids=["a", "b"])


def test_unnamed_columns_that_stand_out_by_their_numbers(read):
    rows = np.tile(VALUES, (2, 1))

    def read_table(*columns):
        return read("a.csv", pd.DataFrame(np.c_[columns]).to_csv(header=False, index=False))

    check(read_table(rows, [0, 1, 1] * 2), rows, labels=[0, 1, 1] * 2)
    check(read_table(range(101, 107), rows), rows, ids=[*range(101, 107)])
    check(read_table(np.arange(6) / 100, rows), rows.T, ids=[1, 2, 3])
    check(read_table(np.zeros(6), rows), np.c_[np.zeros(6), rows])


def bare(*columns, separator=","):
    return pd.concat(map(pd.DataFrame, columns), axis=1).to_csv(
        header=False, index=False, sep=separator
    )


def counts(high, rows=40):
    return np.random.default_rng(high).integers(0, high, (rows, 12))


@pytest.mark.parametrize("classes", [[0, 1], [-1, 1], [3, 8], [1], [*range(10)], [100, 200, 300]])
@pytest.mark.parametrize(
    "values", [counts(256), counts(9) + 500, counts(16) * (np.arange(12) % 11 > 1)]
)
def test_whole_labels_beside_whole_values_must_be_named(read, values, classes):
    labels = np.resize(classes, len(values)).tolist()
    for content, place in ((bare(labels, values), 0), (bare(values, labels), 12)):
        with pytest.raises(ValueError, match="may hold labels, ids or samples"):
            read("a.csv", content)
        check(read("a.csv", content, labels=place), values, labels)
        assert read("a.csv", content, labels=None).values.shape == (40, 13)
    check(read("ucr.tsv", bare(labels, values, separator="\t")), values, labels)


@pytest.mark.parametrize("values", [counts(1000), counts(20, 500) + 10, counts(256, 1500)])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_labels_may_be_spread_like_the_samples(read, name, values):
    with pytest.raises(ValueError, match="may hold labels, ids or samples"):
        read(name, bare(values))
    check(read(name, bare(values), labels=None), values)
    check(read(name, bare(values), labels=0), values[:, 1:], values[:, 0].tolist())


@pytest.mark.parametrize("gap", ["NaN", "?", ""])
@pytest.mark.parametrize("name", ["ucr.tsv", "bare.csv", "unusual.csv"])
def test_a_missing_label_is_an_error(read, name, gap):
    content = re.sub(r"(?m)^2\b", gap, LABELLED[name])
    with pytest.raises(ValueError, match=r"empty in data row 2|looks like .* a gap"):
        read(name, content)


@pytest.mark.parametrize("names", [["x", "y", "z"], ["acc1", "acc2", "acc3"]])
def test_channels_with_no_time_column(read, names):
    cube = np.random.default_rng(0).normal(size=(2, 3, 10)).round(3)
    steps = pd.DataFrame(np.hstack(cube).T, columns=names)
    long = steps.assign(id=np.repeat(["a", "b"], 10)).to_csv(index=False)
    for content in (long, steps.to_csv(), steps.to_csv(index=False), bare(steps)):
        with pytest.raises(ValueError, match="transpose=True or False"):
            read("a.csv", content)
        assert read("a.csv", content, transpose=False).values.shape == (20, 3)
    check(read("a.csv", long, transpose=True, dtype="f8"), cube, ids=["a", "b"])
    check(read("a.csv", steps.to_csv(), transpose=True, dtype="f8"), np.hstack(cube), ids=names)


@pytest.mark.parametrize(
    "content", ["0,1,2,3\n" + lines("{label},{values}"), lines("{values},{label}")]
)
def test_doubtful_labels_beside_fractions_must_be_named(read, content):
    with pytest.raises(ValueError, match="may hold labels, ids or samples"):
        read("a.csv", content)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("ids", [["a", "b", "c"], [1, 2, 3], [907, 15, 4400]])
@pytest.mark.parametrize("values", [counts(256, 3), counts(256, 3) / 8])
@pytest.mark.parametrize("times", [np.arange(36) % 12, np.arange(36) % 12 / 4, np.arange(36) ** 2])
def test_a_long_table_with_no_header_must_be_named(read, name, ids, values, times):
    frame = pd.DataFrame({"id": np.repeat(ids, 12), "time": times, "value": values.ravel()})
    for table in (frame, frame.sort_values("time", kind="stable"), frame[["time", "id", "value"]]):
        content, place = bare(table, separator="\t" if "tsv" in name else ","), [*table].index
        with pytest.raises(ValueError, match=r"may be a long table.*ids=0, time=1"):
            read(name, content)
        check(read(name, content, ids=place("id"), time=place("time")), values, ids=ids)
    with pytest.raises(ValueError, match="ids=0"):
        read(name, bare(frame[["id", "value"]]))
    check(read(name, bare(frame[["id", "value"]]), ids=0), values, ids=ids)


def test_a_wide_table_that_looks_long(read):
    content = "1,0,0.5\n1,1,1.5\n2,0,2.5\n2,1,3.5\n"
    check(read("a.csv", content, time=None), [[0, 0.5], [1, 1.5], [0, 2.5], [1, 3.5]], [1, 1, 2, 2])


def test_totals_and_repeated_headers_are_not_samples(read):
    content = "Store,Jan,Feb,Mar,Total\n" + lines("s{row},{values},99")
    check(read("a.csv", content * 2), [*VALUES] * 2, ["s0", "s1", "s2"] * 2)


def test_parquet(tmp_path):
    def read(frame):
        frame.to_parquet(tmp_path / "a.parquet")
        return wb.read_series(tmp_path / "a.parquet")

    check(read(pd.DataFrame(VALUES, ["1", "2", "3"], ["a", "b", "c"])), ids=["1", "2", "3"])
    check(read(pd.DataFrame(VALUES, [5, 9, 2], ["a", "b", "c"])), ids=[5, 9, 2])
    dated = pd.DataFrame(VALUES, pd.date_range("2024", periods=3), ["a", "b", "c"])
    check(read(dated), VALUES.T, ids=["a", "b", "c"])
    short = [[1.5, 2, 3], [4.5, 5, np.nan]]
    check(read(pd.DataFrame({"v": [[1.5, 2, 3], [4.5, 5]], "label": [3, 4]})), short, [3, 4])
    long = pd.DataFrame({"id": [*"xyxyx"], "time": [10, 2, 9, 1, 2], "value": [3, 5, 2, 4.5, 1.5]})
    check(read(long), short, ids=["x", "y"])
    with pytest.raises(ValueError, match="a series is missing"):
        read(pd.DataFrame({"v": [None, [4.5, 5]]}))
    with pytest.raises(ValueError, match="'id' is empty in data row 2"):
        read(pd.DataFrame(VALUES, pd.Index(["a", None, "c"], "string", name="id"), [*"abc"]))


def test_numpy(tmp_path):
    path = tmp_path / "a.npy"
    cube = np.arange(30).reshape(3, 2, 5)
    for saved in (cube, cube.swapaxes(1, 2)):
        np.save(path, saved)
        check(wb.read_series(path), cube)
    check(wb.read_series(path, transpose=False), cube.swapaxes(1, 2))
    np.save(path, np.c_[[1, 2, 1], VALUES])
    check(wb.read_series(path, labels=0), labels=[1, 2, 1])
    np.save(path, np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        wb.read_series(path)

    np.savez(tmp_path / "a.npz", X_train=VALUES, y_train=[1, 2, 1], X_test=cube)
    check(wb.read_series(tmp_path / "a.npz", key="X_train"), labels=[1, 2, 1])
    with pytest.raises(ValueError, match="key=: 'X_train', 'y_train', 'X_test'"):
        wb.read_series(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("number", "dtype"),
    [("0.1", "f4"), ("16777217", "f8"), ("101325.001", "f8"), ("1e60", "f8"), ("1e-60", "f8")],
)
def test_float32_only_where_no_digit_is_lost(read, number, dtype):
    series = read("a.csv", f"0.5,{number}\n1.5,2.5\n")
    assert series.values.dtype == dtype
    assert series.values[0, 1] == np.dtype(dtype).type(number)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv: the file is empty"),
        ("a.csv", "t0,t1\n", "no data rows"),
        ("a.csv", "Wert\n-0,5\n2,25\n3,75\n2,10\n", "decimal commas"),
        ("a.txt", "1,5\n2,25\n3,75\n4,1\n", "decimal commas"),
        ("a.csv", "0,1,2\n3,4,5\n", "pass header="),
        ("a.csv", ",45,230,17\n88,190,34,201\n", "pass header="),
        ("a.csv", "#N/A,4.5,23,1.7\n8.8,19,3.4,20\n", "pass header="),
        ("a.csv", "t0,t1\n1.5,2,3,4\n", "header has 2 names"),
        ("a.csv", WIDE.replace("-1.25", "#DIV/0!"), "column 't1' holds '#DIV/0!'"),
        ("a.tsv", LABELLED["ucr.tsv"].replace("0.5", "oops"), "column 1 holds 'oops'"),
        ("a.csv", 't0;t1\n"1.234,5";2,5\n', "'1.234,5', which is not a number"),
        ("a.csv", "t0;t1\n1.234;7\n980;2.500\n", "if '1.234' is over a thousand"),
        ("a.tsv", "NaN\t1.5\t2\nNaN\t2.5\t0.5\n", "column 0 holds 'NaN'"),
        ("a.npz", "PK\x03\x04", "a.npz: File is not a zip"),
        ("a.csv", "time,a\n1,2.5\n2,3.5\nTotal,6\n", "'Total', which is no time"),
        ("a.csv", "id,time,value\na,1,2\na,2,3\nTotal,3,5\n", "'Total', which looks like a total"),
        ("a.csv", "id,a,b\n1,2,3\n2,4,5\nMean,3,4\n", "'Mean', which looks like a total"),
        ("a.csv", "time,a,b,label\n1,2.5,3,0\n2,3.5,4,1\n", "say what a series is"),
        ("a.csv", "time,unit,a\n1,7,2.5\n1,8,3.5\n2,7,4\n2,8,5\n", "say what a series is"),
        ("a.csv", "who,visit,kg\n7,1,2.5\n7,2,3.5\n9,1,4\n9,2,5\n", "may be a long table"),
        ("a.csv", 't0,t1,note\n1.5,2,"open\n2.5,3,x\n', "unexpected end of data"),
        ("a.csv", "id,time,value\na,1,2\na,1,3\n", "repeated or no time in data row 2"),
        ("a.csv", "id,time,value\na,01/02/2024,2\na,02/01/2024,3\n", "write the dates"),
        ("a.ts", "@classLabel true 1\n@data\n1,2:1\n1,2\n", "line 4 does not end in"),
        ("a.ts", "@data\n1,2:3,4\n1,2\n", "number of channels"),
        ("a.arff", ARFF_HEAD + "@data\n1,2\n", "2 values for 3 attributes"),
    ],
)
def test_bad_files_name_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_other_encodings_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text(WIDE, encoding="utf-16")
    with pytest.raises(ValueError, match="not UTF-8"):
        wb.read_series(tmp_path / "a.csv")


def test_quoted_and_plain_rows_mix_and_only_usual_gaps_are_gaps(tmp_path):
    path = tmp_path / "mixed.csv"
    path.write_text('id,t0,t1,t2\na,0.5,NA,2\n"b,\nc", 1.5,"2",3\nd,2.5,1\n')
    series = wb.read_series(path)
    assert series.ids.tolist() == ["a", "b,\nc", "d"]
    np.testing.assert_array_equal(series.values, [[0.5, np.nan, 2], [1.5, 2, 3], [2.5, 1, np.nan]])
    path.write_text("id,t0,t1\na,0.5,1\nb,1.5,nan(1)\n")
    with pytest.raises(ValueError, match=r"column 't1' holds 'nan\(1\)'"):
        wb.read_series(path)
