"""What a profile means. A warning claims a problem; a note explains, and healthy runs have them.

A summary cannot show that the GPU was idle. Where there are timestamps, a warning needs them too.
"""

import textwrap
from collections.abc import Iterator
from html import escape

import numpy as np
import pandas as pd

from workbench.profiling.names import base_name, short_name
from workbench.profiling.table import Profile, busy_time, idle_gaps, span
from workbench.profiling.table import format_time as time

_PRODUCTS = "(?i)gemm|gemv|matmul|nvjet|xmma"
_ELEMENTWISE = "(?i)elementwise|pointwise|activation|sigmoid|relu|tanh|bias|clear|fill|scale|clamp"
_HOST_COPIES = ["memcpy HtoD", "memcpy DtoH"]

Found = Iterator[tuple[str, str, str]]


class Findings(pd.DataFrame):
    """A DataFrame of level, rule and message, shown without cutting the messages short."""

    def __repr__(self) -> str:
        lines = self.level + ": " + self.rule + ". " + self.message
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="    ") for line in lines)

    def _repr_html_(self) -> str:
        titles = self.rule.mask(self.level == "warning", "Warning: " + self.rule)
        items = "".join("<li><b>" + titles + ".</b> " + self.message.map(escape) + "</li>")
        return f'<ul class="wb-findings tex2jax_ignore mathjax_ignore">{items}</ul>'


def explain(profile: Profile) -> Findings:
    found = [("note", "No GPU work", "The profile has no GPU rows, so there is nothing to judge.")]
    if (rules := _Rules(profile)).gpu_s:
        found = [*rules.stalls(), *rules.overheads(), *rules.kernel_notes(), *rules.host_notes()]
    found.sort(key=lambda finding: finding[0] != "warning")
    return Findings(found, columns=["level", "rule", "message"])


def _listed(rows: pd.DataFrame) -> str:
    return ", ".join(f"{short_name(r.name, 60)} ({r.share:.1%})" for r in rows[:5].itertuples())


class _Rules:
    def __init__(self, profile: Profile) -> None:
        rows = profile.to_frame()
        rows["steady_s"] = rows.total_s - rows.max_s.fillna(rows.avg_s)  # without first-call costs
        rows["base"] = rows["name"].map(base_name).astype(str)
        self.gpu, self.api = rows[rows.section == "gpu"], rows[rows.section == "api"]
        self.kernels = self.gpu[~self.gpu.base.str.fullmatch("memcpy( .to.)?|memset")]
        self.reads = self.gpu[self.gpu.base == "memcpy DtoH"]
        self.gpu_s, self.kernel_s = self.gpu.total_s.sum(), self.kernels.total_s.sum()
        self.launches = self.kernels.calls.sum()
        self.events = profile.gpu_events()
        self.gaps = idle_gaps(self.events)
        self.span_s = span(self.events)  # zero without timestamps
        self.busy_s = self.span_s - self.gaps.idle_s.sum()

    def calls(self, pattern: str) -> pd.DataFrame:
        return self.api[self.api["name"].str.match(pattern)]

    def stalls(self) -> Found:
        count, total = self.reads.calls.sum(), self.reads.total_s.sum()
        idle = self.gaps.idle_s[self.gaps.after.isin(self.reads["name"])].sum()
        if count >= max(100, self.launches / 50) and total / count < 10e-6:
            yield "warning" if idle >= 0.1 * self.span_s else "note", "Frequent read-backs", (
                f"{count:,} copies to the host average {time(total / count)}, beside "
                f"{self.launches:,} launches. Each can make the host wait until the GPU runs dry"
                + (f": it idled {time(idle)} of {time(self.span_s)} after them" if idle else "")
                + ". Keep running sums on the GPU, and read them back less often."
            )  # fmt: skip
        long = self.gaps[self.gaps.idle_s >= 1e-3]
        if long.idle_s.sum() > 0.1 * self.span_s:
            worst = long.loc[long.idle_s.idxmax()]
            recurs = len(long) >= 50 and len(long) * long.idle_s.median() >= 0.5 * self.span_s
            yield "warning" if recurs else "note", "Idle gaps", (
                f"Of {time(self.span_s)} from its first work to its last, the GPU idled "
                f"{time(long.idle_s.sum())} in gaps of 1 ms or more ({len(long):,} in all). The "
                f"longest, {time(worst.idle_s)}, follows {short_name(worst.after, 60)}. If that is "
                "not set-up, prepare the next work on the host while the GPU runs."
            )  # fmt: skip
        if 0 < self.busy_s < 0.95 * self.gpu_s:
            yield "note", "Overlap", (
                f"Streams or cards overlap: {time(self.gpu_s)} of work took {time(self.busy_s)}. "
                "A row that runs beside another may save less than its time if made faster."
            )  # fmt: skip

    def overheads(self) -> Found:
        # Replaying a graph is the cure, and its call blocks when the GPU is behind: not counted.
        cost = self.calls("cu(da)?Launch(?!Host)").steady_s.sum()
        small = self.launches >= 1000 and self.kernel_s / self.launches < 10e-6
        if small and cost >= self.kernel_s and self.busy_s <= 0.8 * self.span_s:
            yield "warning", "Launch-bound", (
                f"{self.launches:,} kernels average {time(self.kernel_s / self.launches)}: they "
                f"ran for {time(self.kernel_s)}, and launching them took {time(cost)}. Fuse them, "
                "give each more work, or replay them as a CUDA graph."
            )  # fmt: skip
        copies = self.gpu[self.gpu.base.isin(_HOST_COPIES)]
        if copies.calls.sum() >= 20 and copies.steady_s.sum() >= max(0.3 * self.gpu_s, 0.01):
            bare = self.busy_s - busy_time(self.events[~self.events["name"].isin(copies["name"])])
            yield "warning" if bare >= 0.3 * self.busy_s else "note", "Transfer-heavy", (
                f"{copies.calls.sum():,} copies between host and GPU take "
                f"{time(copies.total_s.sum())}, {copies.share.sum():.1%} of GPU time"
                + (f", {time(bare)} of it with no kernel running" if self.busy_s else "")
                + ". Keep data on the GPU, or pin host memory and copy on a second stream."
            )  # fmt: skip
        made = self.calls("(cudaMalloc|cudaHostAlloc|cuMem(Host)?Alloc)(?!Async|FromPool)")
        count, freed = made.calls.sum(), self.calls("cu(da|Mem)Free(?!Async)").calls.sum()
        if count >= 100 and freed >= count / 2 and made.steady_s.sum() >= 0.1 * self.gpu_s:
            yield "warning", "Allocation churn", (
                f"{count:,} allocations, with {freed:,} frees, take {time(made.total_s.sum())} "
                f"against {time(self.gpu_s)} of GPU work. Reuse buffers, or use a memory pool."
            )  # fmt: skip

    def kernel_notes(self) -> Found:
        is_product = self.kernels.base.str.contains(_PRODUCTS)
        share = self.kernels.share[is_product].sum()
        message = f"Of {time(self.gpu_s)} on the GPU, start with {_listed(self.gpu[:3])}."
        if share >= 0.4:
            message += f" Matrix multiplies total {time(share * self.gpu_s)} ({share:.1%}): try "
            message += "lower precision on tensor cores, or avoid multiplying zeros."
        yield "note", "Hot spots", message
        if steps := self._steps():
            yield "note", "Steps", (
                f"Call counts suggest {steps:,} steps, each with {time(self.gpu_s / steps)} of GPU "
                f"work, {self.launches / steps:.3g} launches and "
                f"{self.reads.calls.sum() / steps:.2g} read-backs. That is a guess."
            )  # fmt: skip
        major = self.kernels[(self.kernels.calls >= 100) & (self.kernels.share >= 0.02)]
        simple = major[major["name"].map(short_name).astype(str).str.contains(_ELEMENTWISE)]
        simple = simple[~is_product[simple.index]]
        if len(simple) >= 3 and simple.share.sum() >= 0.15:
            yield "note", "Worth fusing", (
                f"{len(simple)} kernels that sound elementwise take {time(simple.total_s.sum())} "
                f"({simple.share.sum():.1%}): {_listed(simple)}. If they pass over the same data, "
                "one kernel would read it once."
            )  # fmt: skip
        mixed = major[(major.max_s >= 50 * major.min_s) & (major.avg_s >= 10 * major.min_s)]
        for row in mixed.itertuples():
            yield "note", "Mixed sizes", (
                f"{short_name(row.name, 60)} takes from {time(row.min_s)} to {time(row.max_s)}, "
                f"so its average, {time(row.avg_s)}, may describe no call. Time each size apart."
            )  # fmt: skip

    def host_notes(self) -> Found:
        calls = self.calls("cu(da)?Memcpy")
        total = calls.total_s.sum()
        copying = self.gpu.total_s[self.gpu.base.str.match("memcpy( .to.)?$")].sum()
        if total >= max(5 * copying, copying + self.gpu_s / 4, 0.01, 50e-6 * calls.calls.sum()):
            yield "note", "Copy call is waiting", (
                f"The host spends {time(total)} in copy calls, chiefly {_listed(calls[:1])}, but "
                f"the copies take {time(copying)} on the GPU. The rest is mostly waiting for "
                "earlier kernels: make those faster, not the copies."
            )  # fmt: skip
        rest = self.calls("(?!.*(Memcpy|Synchronize))")
        longest = rest.total_s - rest.steady_s
        if len(once := rest[(longest >= 0.05) & (longest >= rest.total_s / 2)]):
            yield "note", "One-off cost", (
                f"{time(longest[once.index].sum())} goes to a single call each of "
                f"{', '.join(once['name'])}: probably set-up or exit. Warm up before profiling."
            )  # fmt: skip

    def _steps(self) -> int:
        """The largest count whose multiples, give or take two, cover most of the kernels' time."""
        calls, seconds = self.kernels.calls.to_numpy(), self.kernels.total_s.to_numpy()
        fits = []
        for count in set(calls[calls >= 100][:50]):
            near = abs(calls - count * np.maximum(1, np.rint(calls / count))) <= 2
            if seconds[near].sum() >= 0.8 * self.kernel_s:
                fits.append(int(count))
        return min((count for count in fits if count >= max(fits) - 2), default=0)
