"""Two profiles side by side, even from tools that spell a kernel differently."""

from typing import Any

import pandas as pd

from workbench.profiling.names import base_name
from workbench.profiling.table import Profile


class Comparison(pd.DataFrame):
    """What `wb.compare` returns: a DataFrame with a plot of its own."""

    def plot(self, top: int = 6) -> Any:
        """The total time of each side's `top` kernels."""
        from workbench.ui.profile_plots import before_and_after

        return before_and_after(self, top)


def compare(before: Profile, after: Profile) -> Comparison:
    """A row per name. `speedup` is per call; `found` is "both", or the one side that has the row.

    Names match exactly, or else without templates and arguments if each side has one such name.
    """
    if not (isinstance(before, Profile) and isinstance(after, Profile)):
        raise TypeError("compare takes two profiles, from wb.profile or wb.read_profile")
    old, new = before.to_frame(), after.to_frame()
    keys, sides = ["section", "name"], ("_before", "_after")
    twins = pd.merge(*map(_unique_bases, (old, new)), on=["section", "base"], suffixes=("", "_new"))
    old["name"] = old.merge(twins, "left", keys).name_new.fillna(old["name"])
    rows = old.merge(new, "outer", keys, suffixes=sides, indicator="found")
    rows["found"] = rows.found.map({"both": "both", "left_only": "before", "right_only": "after"})
    rows["speedup"] = rows.avg_s_before / rows.avg_s_after
    rows["weight"] = rows[["total_s_before", "total_s_after"]].max(axis=1)
    rows = rows.sort_values(["section", "weight"], ascending=False, ignore_index=True)
    figures = [column + side for column in ("avg_s", "calls", "total_s") for side in sides]
    rows = rows.astype({"calls_before": "Int64", "calls_after": "Int64"})
    return Comparison(rows[[*keys, "found", "speedup", *figures]])


def _unique_bases(rows: pd.DataFrame) -> pd.DataFrame:
    bases = rows.assign(base=rows["name"].map(base_name).astype(str))
    return bases.drop_duplicates(["section", "base"], keep=False)
