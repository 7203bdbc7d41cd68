"""The Natives of pandas: frames, series and indexes by their columns, and its scalars."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from gymbal.core.errors import SnapshotError
from gymbal.state import decode, encode
from gymbal.state.arrays import copy_of
from gymbal.state.graph import is_equal
from gymbal.state.native import Encoded, Native
from gymbal.state.values import Value


class _Table(Native):
    """A DataFrame, a Series or an Index. A restore keeps one that is unchanged, and else makes a new one."""

    is_data = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if isinstance(obj, pd.Index):
            return _get_index(obj)
        is_series = isinstance(obj, pd.Series)
        return {
            "index": _get_index(obj.index),
            "names": encode(obj.name, "name") if is_series else _get_index(obj.columns),
            "columns": [_get_column(x) for x in ([obj] if is_series else (x for _, x in obj.items()))],
            "attrs": encode(obj.attrs, "attrs") if obj.attrs else None,
        }

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if live is not None and is_equal(self.get_state(live, True), state):
            return live
        if issubclass(cls, pd.Index):
            return _make_index(state)
        columns = [*map(_make_column, state["columns"])]
        if cls is pd.Series:
            made = columns[0].rename(decode(state["names"]))
        else:
            made = pd.DataFrame(dict(enumerate(columns)), index=range(len(_make_index(state["index"]))))
            made.columns = _make_index(state["names"])
        made.index, made.attrs = _make_index(state["index"]), decode(state["attrs"]) if state["attrs"] else {}
        return made


def _get_column(column: Any) -> Encoded:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = copy_of(column.array.codes)
        return {"codes": codes, "categories": _get_index(dtype.categories), "ordered": dtype.ordered}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"data": copy_of(column.array.tz_convert(None).to_numpy()), "zone": _name_zone(dtype.tz)}
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        return {"data": copy_of(column.to_numpy())}
    if pd.api.types.infer_dtype(entries := column.to_numpy(object), skipna=False) == "string":
        text = "\0".join(entries).encode(errors="surrogatepass")  # much quicker than a list of them
        if text.count(0) == len(entries) - 1:
            return {"text": copy_of(np.frombuffer(text, np.uint8)), "dtype": str(dtype)}
    return {"entries": encode(entries.tolist(), "a column"), "dtype": str(dtype)}


def _make_column(state: Encoded) -> Any:
    if "codes" in state:
        categories = _make_index(state["categories"])
        return pd.Series(pd.Categorical.from_codes(state["codes"].copy(), categories, state["ordered"]))
    if "data" in state:
        column = pd.Series(state["data"].copy())
        return column.dt.tz_localize("UTC").dt.tz_convert(state["zone"]) if "zone" in state else column
    text = state["text"].tobytes().decode(errors="surrogatepass") if "text" in state else None
    return pd.Series(decode(state["entries"]) if text is None else text.split("\0"), dtype=state["dtype"])


def _get_index(index: Any) -> Encoded:
    state = {"names": encode(list(index.names), "an index's names")}
    if isinstance(index, pd.RangeIndex):
        return state | {"range": [int(index.start), int(index.stop), int(index.step)]}
    if isinstance(index, pd.MultiIndex):
        return state | {"levels": [*map(_get_index, index.levels)], "codes": [*map(copy_of, index.codes)]}
    has_frequency = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return state | {"column": _get_column(index), "frequency": index.freqstr if has_frequency else None}


def _make_index(state: Encoded) -> Any:
    if "range" in state:
        index = pd.RangeIndex(*state["range"])
    elif "levels" in state:
        index = pd.MultiIndex([*map(_make_index, state["levels"])], [x.copy() for x in state["codes"]])
    else:
        column = _make_column(state["column"])
        index = pd.Index(column, dtype=column.dtype, tupleize_cols=False)
        if state["frequency"]:
            index.freq = state["frequency"]
    return index.set_names(decode(state["names"]))


def _name_zone(zone: Any) -> str:
    try:
        pd.DatetimeTZDtype(tz=str(zone))
    except (KeyError, ValueError):
        raise SnapshotError(f"has the time zone {zone}, which pandas does not know by name") from None
    return str(zone)


def _join_time(cls: Any, time: np.datetime64, zone: str | None) -> Any:
    return cls(time).tz_localize("UTC").tz_convert(zone) if zone else cls(time)


def find_native(cls: type) -> Native | None:
    if cls in (pd.DataFrame, pd.Series) or issubclass(cls, pd.Index):
        return _Table()
    scalars = {
        pd.Timestamp: Value(lambda time: [time.to_datetime64(), time.tz and _name_zone(time.tz)], _join_time),
        pd.Timedelta: Value(lambda span: [span.to_timedelta64()]),
        pd.Period: Value(lambda period: [str(period), period.freqstr]),
        type(pd.NaT): Value(lambda _: (), lambda cls: pd.NaT),
        type(pd.NA): Value(lambda _: (), lambda cls: pd.NA),
    }
    return scalars.get(cls)
