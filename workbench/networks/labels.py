"""Labels of any kind: as class numbers, and as bytes for a checkpoint."""

import json
import re
from struct import unpack_from
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray

from workbench.runtime.interop import device_view


def as_labels(labels: Any) -> pd.Series:
    """pandas keeps each value's type, where NumPy would turn [1, "a"] into text."""
    if np.ma.isMaskedArray(labels) and labels.mask.any():
        raise ValueError("some labels are masked; leave those rows out")
    labels = labels.squeeze("columns") if isinstance(labels, pd.DataFrame) else labels
    if not isinstance(labels, list | tuple | pd.Series | pd.Index | ExtensionArray):
        labels = np.asarray(labels if (view := device_view(labels)) is None else view)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.ndim != 1:
            raise ValueError(f"labels must be one value for each row, not shaped {labels.shape}")
        labels = labels if labels.dtype.isnative else labels.astype(labels.dtype.newbyteorder())
    series = pd.Series(labels)
    if any(isinstance(label, list | np.ndarray) for label in series.head(1)):
        raise ValueError("labels must be one value for each row, not a one-hot list")
    if series.isna().any():
        raise ValueError(f"the label of row {series.isna().argmax()} is missing")
    return series


def find_classes(labels: pd.Series, outputs: int) -> pd.Series:
    """The label that each output stands for."""
    if isinstance(labels.dtype, pd.CategoricalDtype) and len(labels.dtype.categories) == outputs:
        return pd.Series(labels.dtype.categories, dtype=labels.dtype)
    classes = labels.drop_duplicates()
    if labels.dtype.kind in "iuf" and classes.isin(range(outputs)).all():
        return pd.Series(range(outputs), dtype=labels.dtype)
    if len(classes) != outputs:
        raise ValueError(
            f"the labels hold {len(classes)} classes, but the last layer has {outputs} outputs; "
            "if these rows lack some classes, pass a pandas Categorical that lists them all"
        )
    # Values of mixed types have no order of their own.
    key = (lambda values: values.map(repr)) if classes.dtype == object else None
    return classes.sort_values(key=key, ignore_index=True)


def class_numbers(labels: pd.Series, classes: pd.Series) -> np.ndarray:
    codes, distinct = labels.factorize()
    numbers = {label: number for number, label in enumerate(classes)}
    if unknown := [label for label in distinct if label not in numbers]:
        raise ValueError(f"the label {unknown[0]!r} is not among this network's classes")
    return np.array([numbers[label] for label in distinct], np.int32)[codes]


def pack(classes: pd.Series) -> np.ndarray:
    """An Arrow stream. An Arrow column has one type, so each Python object gets its own."""
    values, coding = classes, None
    if isinstance(classes.dtype, pd.CategoricalDtype):  # Arrow's own form loses pd.cut's intervals
        values = pd.Series(classes.cat.categories)
        coding = {"codes": classes.cat.codes.tolist(), "ordered": bool(classes.cat.ordered)}
    try:
        if values.dtype == object:
            table = pa.table({str(number): [label] for number, label in enumerate(values)})
        else:
            table = pa.Table.from_pandas(values.to_frame("classes"), preserve_index=False)
        schema = table.schema.with_metadata(
            {**(table.schema.metadata or {}), "coding": json.dumps(coding)}
        )
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), schema) as stream:
            stream.write(table)
        if unpack(content := np.frombuffer(sink.getvalue(), np.uint8)).tolist() != classes.tolist():
            raise ValueError("they would not come back the same")
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise TypeError(f"a checkpoint cannot hold these labels: {error}") from error
    return content


def unpack(content: np.ndarray) -> pd.Series:
    try:
        reader = pa.ipc.open_stream(stream := content.tobytes())
        if not _is_plain(stream) or re.search("view|run_end", str(reader.schema.types)):
            raise ValueError("its classes are compressed, or claim more than it holds")
        (table := reader.read_all()).validate(full=True)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"its classes are damaged ({error})") from error
    if table.column_names == ["classes"]:
        values = table.to_pandas()["classes"].rename(None)
    else:
        row = table.to_pylist()[0].values()
        values = pd.Series([tuple(x) if isinstance(x, list) else x for x in row], dtype=object)
    coding = json.loads(table.schema.metadata[b"coding"])
    return pd.Series(pd.Categorical.from_codes(categories=values, **coding)) if coding else values


def _is_plain(stream: bytes) -> bool:
    """Whether it is one uncompressed batch, with a bit for each value. PyArrow does not say."""
    messages = list(pa.ipc.MessageReader.open_stream(stream))
    kinds = [(message.type, message.metadata_version) for message in messages[1:]]
    if kinds != [("record batch", pa.MetadataVersion.V5)]:
        return False
    header = messages[1].metadata.to_pybytes()  # a FlatBuffer, laid out as in Arrow's Message.fbs

    def follow(table: int, field: int) -> int:
        offsets = table - unpack_from("<i", header, table)[0]
        size, _, *fields = np.frombuffer(header, "<u2", 6, offsets).tolist()
        at = fields[field] if 4 + 2 * field < size else 0
        return at and table + at + unpack_from("<I", header, table + at)[0]

    batch = follow(unpack_from("<I", header)[0], 2)
    values, buffers = (
        np.frombuffer(header, "<u8", 2 * unpack_from("<I", header, at)[0], at + 4).tolist()
        for at in (follow(batch, 1), follow(batch, 2))
    )
    claimed = max(sum(values[::2]) / 8, sum(buffers[1::2]))
    return not follow(batch, 3) and values[:1] > [0] and claimed <= len(stream)
