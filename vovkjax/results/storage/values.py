"""Python values as strict JSON, and back.

What JSON lacks becomes an object with one key, a tag that starts with ``$``. The tags are a closed
list, so a file cannot name a class or a function.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from vovkjax.errors import DataError

Place = tuple[str, ...]


def _zoned(text: str, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)


def _as_array(dtype: str, items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object) if dtype == "object" else np.array(items, dtype)


def _array_parts(array: np.ndarray) -> list[Any]:
    items = array.astype(np.int64) if array.dtype.kind in "mM" else array
    return ["object" if array.dtype == object else array.dtype.str, items.tolist()]


# Each tag has a type, its parts, and the way back from them. A subclass comes before its base.
_TAGS: dict[str, tuple[Any, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "$float": (float, lambda v: [repr(v)], float),
    "$tuple": (tuple, list, lambda *items: items),
    "$mapping": (Mapping, lambda v: [list(pair) for pair in v.items()], lambda *pairs: dict(pairs)),
    "$bytes": (bytes, lambda v: [v.hex()], bytes.fromhex),
    "$timestamp": (pd.Timestamp, lambda v: [v.isoformat(), getattr(v.tz, "key", None)], _zoned),
    "$datetime": (dt.datetime, lambda v: [v.isoformat()], dt.datetime.fromisoformat),
    "$date": (dt.date, lambda v: [v.isoformat()], dt.date.fromisoformat),
    "$time": (dt.time, lambda v: [v.isoformat()], dt.time.fromisoformat),
    "$duration": (pd.Timedelta, lambda v: [v.to_timedelta64()], pd.Timedelta),
    "$timedelta": (dt.timedelta, lambda v: [v.days, v.seconds, v.microseconds], dt.timedelta),
    "$period": (pd.Period, lambda v: [v.start_time, v.freqstr], pd.Period),
    "$interval": (pd.Interval, lambda v: [v.left, v.right, v.closed], pd.Interval),
    "$decimal": (Decimal, lambda v: [str(v)], Decimal),
    "$fraction": (Fraction, lambda v: [v.numerator, v.denominator], Fraction),
    "$uuid": (UUID, lambda v: [str(v)], UUID),
    "$ticks": (
        np.datetime64 | np.timedelta64,
        lambda v: [v.dtype.str, int(v.astype(np.int64))],
        lambda dtype, ticks: np.array(ticks, dtype)[()],
    ),
    "$labels": (np.ndarray, _array_parts, _as_array),
}


def pack(value: Any, store: Callable[[np.ndarray, Place], Any], place: Place = ()) -> Any:
    """``value`` as JSON. Numeric arrays go to ``store``, with the keys that lead to them."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": store(value, place)}
    if isinstance(value, list):
        return [pack(item, store, (*place, str(i))) for i, item in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(k, str) and k[:1] != "$" for k in value):
        return {key: pack(item, store, (*place, key)) for key, item in value.items()}
    for tag, (kind, parts, _) in _TAGS.items():
        if isinstance(value, kind):
            return {tag: pack(parts(value), store, place)}
    raise DataError(
        f"The label {value!r} cannot be saved, because a file holds no {type(value).__name__}. "
        "Use text, numbers, dates or tuples of them as labels."
    )


def unpack(packed: Any, fetch: Callable[[Any], np.ndarray]) -> Any:
    """The inverse of :func:`pack`. ``fetch`` gets what ``store`` returned."""
    if isinstance(packed, list):
        return [unpack(item, fetch) for item in packed]
    if not isinstance(packed, dict):
        return packed
    tag = next(iter(packed), "")
    if tag == "$array":
        return fetch(packed[tag])
    if tag.startswith("$"):
        return _TAGS[tag][2](*unpack(packed[tag], fetch))
    return {key: unpack(item, fetch) for key, item in packed.items()}


def can_pack(value: Any) -> bool:
    try:
        pack(value, lambda array, place: None)
    except DataError:
        return False
    return True
