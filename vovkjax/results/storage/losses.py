"""Losses by name. A custom one is only mentioned, and the caller supplies it again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vovkjax import scores
from vovkjax.errors import ModelError
from vovkjax.scores.custom import Clipped
from vovkjax.scores.density_rules import DensityPower
from vovkjax.scores.distance_rules import Pinball

Record = dict[str, Any]


def describe(loss: Any) -> Record:
    """One loss, or a mapping from site to loss."""
    if isinstance(loss, Mapping):
        return {"name": "by_site", "sites": {site: describe(one) for site, one in loss.items()}}
    score = scores.resolve(loss)
    if type(score) is Pinball:
        return {"name": "pinball", "level": score.level}
    if type(score) is DensityPower:
        return {"name": "density_power", "beta": score.beta}
    if type(score) is Clipped:
        inner = describe(score.loss)
        return {"name": "clipped", "loss": inner, "low": score.low, "high": score.high}
    if scores.NAMED.get(score.name) == score:
        return {"name": score.name}
    return {"name": "custom", "called": score.name}


def restore(saved: Record, given: Any, where: str = "") -> Any:
    """The saved loss. ``given`` is needed where that is custom, and must agree elsewhere.

    Whether a custom loss is the right one shows only in its values.
    """
    if saved["name"] == "by_site":
        sites = saved["sites"]
        given = given if isinstance(given, Mapping) else dict.fromkeys(sites, given)
        if not given.keys() <= sites.keys():
            raise ModelError(f"loss names the sites {list(given)}, but the file has {list(sites)}.")
        return {k: restore(one, given.get(k), f" of site {k!r}") for k, one in sites.items()}
    if given is None:
        if _is_custom(saved):
            raise ModelError(
                f"The loss{where} was your own, {_words(saved)}, and a file holds no code. Pass it "
                "again, as vj.load(..., loss=)."
            )
        return _built(saved)
    if isinstance(given, Mapping):
        return {k: restore(saved, one, f" of site {k!r}") for k, one in given.items()}
    if not _alike(saved, found := describe(given)):
        remedy = "Pass that one." if _is_custom(saved) else "Leave loss= out."
        raise ModelError(
            f"The loss{where} is {_words(found)}, but {_words(saved)} was saved. {remedy}"
        )
    return given


def _is_custom(record: Record) -> bool:
    return _is_custom(record["loss"]) if "loss" in record else record["name"] == "custom"


def _alike(a: Record, b: Record) -> bool:
    if a["name"] == b["name"] == "clipped":
        return (a["low"], a["high"]) == (b["low"], b["high"]) and _alike(a["loss"], b["loss"])
    return a == b or a["name"] == b["name"] == "custom"


def _built(record: Record) -> scores.Score:
    if record["name"] == "pinball":
        return scores.pinball(record["level"])
    if record["name"] == "density_power":
        return scores.density_power(record["beta"])
    if record["name"] == "clipped":
        return scores.clipped(_built(record["loss"]), record["low"], record["high"])
    return scores.resolve(record["name"])


def _words(record: Record) -> str:
    if record["name"] == "clipped":
        return f"clipped({_words(record['loss'])}, {record['low']}, {record['high']})"
    return record["called"] if record["name"] == "custom" else _built(record).name
