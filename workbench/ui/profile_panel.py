"""A panel that filters and sorts a profile, or a pasted log, and explains it."""

import ipywidgets as widgets

from workbench.profiling import Profile, parse_profile
from workbench.profiling.table import as_html
from workbench.ui.figures import Plot
from workbench.ui.panel import Panel, control, rows_of, weakly
from workbench.ui.profile_plots import bars

ORDERS = {"Time": "total_s", "Calls": "calls", "Avg": "avg_s", "Max": "max_s", "Name": "name"}
MOST_ROWS = 200  # of each section
_REPORT = '<div style="line-height:1.5"><div style="max-height:25em;overflow:auto">{}</div>{}</div>'


class ProfilePanel(Panel):
    """A pasted log stands in for `profile` until the box is cleared. `rows` are those shown."""

    def __init__(self, profile: Profile | None = None) -> None:
        if not isinstance(profile, Profile | None):
            raise TypeError("give a profile, from wb.profile or wb.read_profile, or nothing")
        self._given, self._log = profile or parse_profile(""), None
        self.controls = {
            "filter": control(widgets.Text, "Filter", placeholder="part of a name"),
            "sort": control(widgets.Dropdown, "Sort by", options=list(ORDERS)),
            "log": control(widgets.Textarea, "Paste a log", placeholder="nvprof, Nsight, PyTorch"),
        }
        # JupyterLab styles tables, in either theme, only inside this class.
        self._report = widgets.HTML().add_class("jp-RenderedHTMLCommon")
        super().__init__(rows_of(*self.controls.values()))
        self.widget.children = *self.widget.children[:-1], self._report, self.picture
        self._run()
        for widget in self.controls.values():
            widget.observe(weakly(self._request_run), "value")

    def _run(self) -> None:
        text, order, log = (widget.value for widget in self.controls.values())
        if log != self._log:
            self.profile, self._log = parse_profile(log) if log.strip() else self._given, log
            self._headlines = self.profile.headlines()
            self._findings = self.profile.findings()._repr_html_()
        every = self.profile.to_frame()
        found = every[every["name"].str.contains(text.strip(), case=False, regex=False)]
        ordered = found.sort_values(["section", ORDERS[order]], ascending=[False, order == "Name"])
        self.rows = ordered.groupby("section").head(MOST_ROWS)
        self._report.value = _REPORT.format(as_html(self.rows, self._headlines), self._findings)
        self.picture.value = (bars(found, top=6) if len(found) else Plot((0.01, 0.01))).png()
        self._say(f"Showing {len(self.rows):,} of {len(every):,} rows.")
