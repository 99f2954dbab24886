"""What panels share: a picture, a status line, and one worker thread that does all the work.

Widget callbacks only set flags. Which thread runs them depends on Jupyter's version.
"""

import re
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from html import escape
from typing import Any, Self

import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import DisplayHandle, display

# By notebook cell: its latest run, and the panels shown by that run. They need no other owner.
_on_screen: dict[str, tuple[str, list["Panel"]]] = {}
# A widget dies with its kernel, so the next output is a still of its picture, hidden until then.
_HIDE_STILL = "<style>.jp-OutputArea-child:has(> * > .wb-panel) + * { display: none }</style>"
_VIEW, _PNG = "application/vnd.jupyter.widget-view+json", "image/png"


class Panel(ABC):
    def __init__(self, *controls: widgets.Widget) -> None:
        self.status = widgets.HTML().add_class("wb-status")
        self.picture = widgets.Image(layout={"max_width": "100%", "align_self": "flex-start"})
        self._unseen = widgets.HTML(_HIDE_STILL, layout={"display": "none"})
        self.widget = widgets.VBox([self._unseen, *controls, self.status, self.picture])
        self.widget.add_class("wb-panel")
        self._in_foreground = "google.colab" in sys.modules  # which shows no updates from threads
        self._lock = threading.RLock()
        self._wanted = False  # a run has been asked for, and has not begun
        self._stop = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._error: Exception | None = None
        self._still: DisplayHandle | None = None
        weakref.finalize(self, _close, self.widget).atexit = False

    @property
    def running(self) -> bool:
        return not self._idle.is_set()

    def stop(self) -> None:
        """Asks the work to end, and returns at once."""
        with self._lock:
            self._wanted = False
            self._stop.set()

    def wait(self) -> Self:
        """Blocks until the work ends, and raises its error, if any. Ctrl-C stops the work."""
        try:
            while not self._idle.wait(0.1):  # Windows cannot interrupt an endless wait
                pass
        except KeyboardInterrupt:
            self.stop()
            self._idle.wait()
            raise
        if self._error:
            raise self._error
        return self

    @abstractmethod
    def _run(self) -> None:
        """The work. It should return soon after `_stop` is set."""

    def _request_run(self) -> None:
        """Ends any run in progress and queues one more, however often it is called."""
        with self._lock:
            self._wanted = True
            self._stop.set()
            if self.running:
                return
            self._idle.clear()
        if self._in_foreground:
            self._work()
        else:
            threading.Thread(target=self._work, name="workbench-panel", daemon=True).start()

    def _work(self) -> None:
        while self._begin_run():
            try:
                self._run()
                if self._still:
                    self._still.update(self._cover | {_PNG: bytes(self.picture.value)}, raw=True)
            except KeyboardInterrupt:
                self.stop()
                self._say("Interrupted.")
            except Exception as error:
                self._error = error
                self._say(f"{type(error).__name__}: {error}", is_error=True)

    def _begin_run(self) -> bool:
        with self._lock:
            wanted, self._wanted = self._wanted, False
            if wanted:
                self._error = None
                self._stop.clear()
            else:
                self._idle.set()
            return wanted

    def _say(self, text: str, is_error: bool = False) -> None:
        color = "var(--jp-error-color1, #D55E00)" if is_error else "inherit"
        classes = "tex2jax_ignore mathjax_ignore"
        self.status.value = f'<span class="{classes}" style="color: {color}">{escape(text)}</span>'

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def _ipython_display_(self) -> None:
        request = getattr(get_ipython(), "parent_header", None)
        # The style works only in JupyterLab. Elsewhere, an empty widget shows in the still's place.
        is_lab = request and "deletedCells" in request["metadata"]
        self._cover = {} if is_lab else {_VIEW: self._unseen.get_view_spec()}
        display({_VIEW: self.widget.get_view_spec(), "text/plain": repr(self)}, raw=True)
        still = self._cover | {_PNG: bytes(self.picture.value)}
        self._still = display(still, raw=True, display_id=True)
        if request:
            cell = request["metadata"].get("cellId") or request["content"].get("code")
            run = request["header"]["msg_id"]
            earlier_run, panels = _on_screen.get(cell, (run, []))
            _on_screen[cell] = run, [*panels, self] if run == earlier_run else [self]


def weakly(method: Callable[..., None], *arguments: Any) -> Callable[[Any], None]:
    """A widget's callback. ipywidgets keeps every open widget, which must not keep the panel."""
    reference = weakref.WeakMethod(method)
    return lambda _: alive(*arguments) if (alive := reference()) else None


def _close(widget: widgets.Widget) -> None:
    for child in getattr(widget, "children", ()):
        _close(child)
    widget.close()


def control(kind: type[widgets.Widget], label: str, **traits: Any) -> Any:
    """A labelled input, of the one size that lines up in `rows_of`."""
    look = {"style": {"description_width": "140px"}, "layout": {"width": "365px", "margin": "2px"}}
    widget = kind(description=label, **look, **traits)
    return widget.add_class("wb-" + "-".join(re.findall(r"\w+", label.lower())))


def rows_of(*controls: widgets.Widget) -> widgets.Widget:
    return widgets.Box(controls, layout={"flex_flow": "row wrap", "max_width": "760px"})
