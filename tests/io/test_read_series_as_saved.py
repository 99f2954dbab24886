"""Series files that are easy to misread: each gives the clean result, or an override that does."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb

X = np.random.default_rng(1).normal(size=(8, 12)).round(4)
DAYS = pd.date_range("2024-01-08", periods=12)
LONG = pd.DataFrame({"id": np.repeat([*"abc"], 12), "time": [*range(12)] * 3, "v": X[:3].ravel()})


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "a.csv").write_bytes(content.encode())
        return wb.read_series(tmp_path / "a.csv", dtype="f8", **options)

    return write_and_read


def check(series, values=X):
    np.testing.assert_array_equal(series.values, values, strict=True)


def sensors(times, name=None):
    return pd.DataFrame(X.T, pd.Index(times, name=name)).add_prefix("ch")


@pytest.mark.parametrize("classes", [["Target", "Other"], ["sample", "control"], ["+", "-"]])
def test_a_label_that_is_also_a_column_name(read, classes):
    series = read(pd.DataFrame(X, classes * 4).to_csv(header=False))
    check(series)
    assert series.labels.tolist() == classes * 4
    with pytest.raises(ValueError, match="pass header="):
        read(pd.DataFrame(X, [classes[0], *[classes[1]] * 7]).to_csv(header=False))


def test_a_role_name_beside_numbered_sensors_is_a_header(read):
    table = pd.DataFrame(X[:4].T, DAYS.rename("date"), [101, 17, 205, 3])
    check(read(table.to_csv()), X[:4])


TIMES = {
    "Time (us)": np.arange(12) * 1000,
    "Zeit [s]": np.arange(12) / 100,
    "T": np.arange(12) ** 2,
    "months": pd.period_range("2020-01", periods=12, freq="M"),
    "quarters": pd.period_range("2020-01", periods=12, freq="Q"),
    "named months": DAYS.strftime("%d-%b-%Y"),
    "spans": pd.to_timedelta(range(12), "D"),
}


@pytest.mark.parametrize("name", TIMES)
def test_ways_to_write_times(read, name):
    check(read(sensors(TIMES[name], name).to_csv()))


def test_time_spans_in_parquet(tmp_path):
    long = LONG.assign(time=pd.to_timedelta(LONG.time, "s"))
    for table, values in ((sensors(TIMES["spans"]), X), (long, X[:3])):
        table.to_parquet(tmp_path / "a.parquet")
        check(wb.read_series(tmp_path / "a.parquet", dtype="f8"), values)


@pytest.mark.parametrize(("name", "form"), [("host", "10.0.0.{}"), ("case_id", "2020-0{}")])
def test_ids_that_look_like_dates(read, name, form):
    ids = pd.Index(map(form.format, range(1, 9)), name=name)
    check(read(pd.DataFrame(X, ids).add_prefix("t").to_csv()))


def test_a_temperature_is_no_time(read):
    table = pd.DataFrame(X[:3].T, columns=["T", "p", "Day (kWh)"])
    with pytest.raises(ValueError, match="transpose=True"):
        read(table.to_csv(index=False))
    check(read(table.to_csv(index=False), transpose=True), X[:3])
    check(read(table.set_axis(np.arange(12) / 2).rename_axis("temps").to_csv()), X[:3])
    check(read(LONG.rename(columns={"time": "T"}).sort_values(["T", "id"]).to_csv()), X[:3])
    check(read(pd.DataFrame(X[:, :3]).add_prefix("T").to_csv(index=False)), X[:, :3])


@pytest.mark.parametrize(
    ("table", "values"),
    [
        (pd.DataFrame(X, columns=np.linspace(0, 1, 12).round(3)), X),
        (pd.DataFrame(X, columns=np.logspace(3, 0, 12).round(2)), X),
        (pd.Series(X[0]), X[:1]),
    ],
)
def test_numbers_that_may_be_names(read, table, values):
    with pytest.raises(ValueError, match="pass header="):
        read(table.to_csv(index=False))
    check(read(table.to_csv(index=False), header=True), values)


def test_series_that_rise_or_start_at_zero_are_data(read):
    check(read(pd.DataFrame(np.sort(X)).to_csv(header=False, index=False)), np.sort(X))
    rising = abs(X).cumsum(1).round(4)
    check(read(pd.DataFrame(rising, [0, 9] * 4).to_csv(header=False)), rising)
    check(read("0\n0.5\n0\n1.5\n"), np.array([[0, 0.5, 0, 1.5]]))


@pytest.mark.parametrize(("separator", "small"), [("\t", 60), (";", 0)])
def test_points_that_may_part_thousands(read, separator, small):
    visits = np.array([*range(100, 100 + small), 1617, 2945, 12174], float)
    cells = [f"{n:,.0f}".replace(",", ".") for n in visits]
    days = pd.date_range("2024", periods=len(cells)).strftime("%d.%m.%Y")
    content = pd.DataFrame({"Datum": days, "Besucher": cells}).to_csv(sep=separator, index=False)
    with pytest.raises(ValueError, match=r"'1.617' is over a thousand, pass decimal="):
        read(content)
    check(read(content, decimal=","), visits[None])
    check(read(content, decimal="."), np.array([cells], float))


def test_decimal_marks(read):
    check(read("t0;t1\n1.234,5;2,5\n", decimal=","), np.array([[1234.5, 2.5]]))
    with pytest.raises(ValueError, match=r"'2\.5', which is not a number"):
        read("t0;t1\n1,5;0,5\n1,5;2.5\n")
    with pytest.raises(ValueError, match="decimal must be"):
        read("t0;t1\n1;2\n", decimal="comma")


@pytest.mark.parametrize("name", ["X", "...1", "Unnamed: 0.1"])
def test_row_numbers_are_no_channel(read, name):
    check(read(LONG.rename_axis(name).to_csv()), X[:3])
    assert read(LONG.assign(count=range(36)).to_csv()).values.shape == (3, 2, 12)


def test_blank_lines_in_one_column(read):
    with pytest.raises(ValueError, match="may be a gap; write NaN"):
        read("kg\r\n0.5\r\n1.5\r\n\r\n2.5\r\n")
    for content in ("\nkg\n\n0.5\n1.5\n2.5\n\n\n", "kg\n0.5\n\n1.5\n\n2.5\n\n"):
        check(read(content), np.array([[0.5, 1.5, 2.5]]))


def test_newest_first(read):
    check(read(sensors(DAYS, "date")[::-1].to_csv()))
    check(read(sensors([DAYS[0]] * 12, "date").to_csv(), transpose=True))


@pytest.mark.parametrize("place", [0, 12])
def test_fractions_that_may_be_labels(read, place):
    table = pd.DataFrame(np.insert(X, place, [0.5, 1.5] * 4, axis=1))
    content = table.to_csv(header=False, index=False)
    with pytest.raises(ValueError, match=f"pass labels={place}"):
        read(content)
    check(read(content, labels=place))
    check(read(content, labels=None), table.to_numpy())


@pytest.mark.parametrize("name", [None, "x"])
def test_one_series_beside_its_index(read, name):
    series = pd.Series(X[0], name=name)
    check(read(series.to_csv()), X[:1])
    with pytest.raises(ValueError, match="time=0 alone"):
        read(series.to_csv(header=False))
    check(read(series.to_csv(header=False), time=0), X[:1])


def test_an_empty_margin_and_joined_files(read):
    table = sensors(DAYS, "date")
    check(read("".join(f",{line}\n" for line in table.to_csv().splitlines())))
    check(read("\ufeff" + table[:6].to_csv() + "\ufeff" + table[6:].to_csv()))


def test_numbered_channels_with_no_time_column_are_asked_about(tmp_path):
    values = np.random.default_rng(0).normal(size=(200, 14)).round(3)
    pd.DataFrame(values).add_prefix("ch").to_csv(path := tmp_path / "eeg.csv", index=False)
    with pytest.raises(ValueError, match="transpose=True"):
        wb.read_series(path)
    assert np.array_equal(wb.read_series(path, transpose=True).values, np.float32(values.T))


@pytest.mark.parametrize(
    "content",
    [
        "0.5\t\t1.5\t\t2.25\n3.5\t\t0.25\t\t1.75\n",
        "Ort;Jan;Feb;Mai;Gesamt\nA;0,5;1,5;2,25;4,25\nB;3,5;0,25;1,75;5,5\n",
    ],
)
def test_doubled_tabs_and_a_german_total_add_no_samples(content, tmp_path):
    (path := tmp_path / "table.txt").write_text(content)
    assert wb.read_series(path).values.tolist() == [[0.5, 1.5, 2.25], [3.5, 0.25, 1.75]]
