"""Drives the tutorials' panels in real JupyterLab. Screenshots go to pytest's temporary folder."""

import base64
import re

import nbformat
from test_profile_panel import HOSTILE, LOG

from workbench.resources import resource_dir


def notebook_of(code):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel)


def status(page, pattern):
    label = page.locator(".wb-status", has_text=re.compile(pattern))
    label.wait_for()
    return label.inner_text()


def epoch(text):
    return int(re.search(r"epoch (\d+)", text)[1])


def command(page, name, arguments=None):
    page.evaluate(
        "([name, args]) => jupyterapp.commands.execute(name, args)", [name, arguments or {}]
    )


def set_theme(page, shade):
    command(page, "apputils:change-theme", {"theme": f"JupyterLab {shade}"})
    page.locator(f"body[data-jp-theme-name$='{shade}']").wait_for(state="attached")
    page.locator("#jupyterlab-splash").wait_for(state="detached")


def wait_for_still(page):
    """Until the output that a save would keep holds the picture that the panel shows."""
    read = "async image => [...new Uint8Array(await (await fetch(image.src)).arrayBuffer())]"
    shown = page.locator(".wb-panel img").evaluate(read)
    still = page.locator(f".jp-RenderedImage img[src$='{base64.b64encode(bytes(shown)).decode()}']")
    still.wait_for(state="attached")
    assert not still.is_visible()
    return still


def test_the_tour(run_all, tmp_path):
    tour = nbformat.read(resource_dir("notebooks") / "00_tour.ipynb", as_version=4)
    page, cells = run_all("tour", tour)

    def scroll_to(code):
        at = next(i for i, cell in enumerate(cells) if code in cell["source"])
        page.evaluate(f"jupyterapp.shell.currentWidget.content.scrollToItem({at}, 'center')")

    scroll_to("%%nvprof\n")
    header = page.locator(".wb-profile thead").inner_text().split()
    assert header == ["Type", "Time(%)", "Time", "Calls", "Avg", "Min", "Max", "Name"]
    page.screenshot(path=tmp_path / "profile.png")

    scroll_to("TrainingPanel(")
    panel = page.locator(".wb-panel")
    trained = epoch(status(page, "^Finished"))
    panel.screenshot(path=tmp_path / "finished.png")

    panel.locator(".wb-epochs input").fill("1000000")
    panel.get_by_role("button", name="Start").click()
    status(page, "^Training.*epoch")
    frame = panel.locator("img").get_attribute("src")
    panel.locator(f"img:not([src='{frame}'])").wait_for()
    panel.get_by_role("button", name="Stop").click()
    assert epoch(status(page, "^Stopped")) > trained

    panel.get_by_role("button", name="Start").click()
    status(page, "^Training")
    panel.locator(".wb-hidden-units .noUi-handle").press("ArrowLeft")
    status(page, r"epoch \d\d.*Hidden units changed: restarted")
    panel.get_by_role("button", name="Stop").click()
    status(page, "^Stopped")
    assert panel.locator("img").evaluate("image => image.naturalWidth") > 500
    page.screenshot(path=tmp_path / "restarted.png")


def test_a_networks_panel_in_the_dark_theme(run_all, tmp_path):
    code = """
import workbench as wb
X, y = wb.datasets.mnist()
net = wb.Network((1, 28, 28), [wb.Local(8, 5, stride=2, activation="leaky"), wb.Dense(10)])
wb.ui.TrainingPanel(net, X[::5], y[::5], validation=(X[1::5], y[1::5]), epochs=4)
"""
    page, _ = run_all("network", notebook_of(code))
    set_theme(page, "Dark")
    panel = page.locator(".wb-panel")
    presses = [("Start", "^Finished.*epoch 4.*accuracy"), ("Reset", "^Ready")]
    presses += [("Step", "^Finished.*epoch 1"), ("Profile", "^Finished.*epoch 2")]
    for button, outcome in presses:
        panel.get_by_role("button", name=button).click()
        status(page, outcome)
    panel.locator(".wb-profile").wait_for()
    page.screenshot(path=tmp_path / "profiled.png")
    panel.get_by_role("button", name="Python").click()
    assert "model.fit(X, labels, epochs=2)" in panel.locator("pre").inner_text()
    page.screenshot(path=tmp_path / "python.png")
    wait_for_still(page)

    panel.locator(".wb-epochs input").fill("-1")
    panel.get_by_role("button", name="Start").click()
    status(page, "^ValueError: epochs")


def test_the_distance_panel_in_the_dark_theme(run_all, tmp_path):
    page, _ = run_all("distances", notebook_of("import workbench as wb\nwb.ui.DistancePanel()"))
    set_theme(page, "Dark")
    status(page, r"\(7 of 150\)")
    page.locator(".wb-metric select").select_option("euclidean")
    status(page, r"\(13 of 150\)")
    page.screenshot(path=tmp_path / "distances.png")

    still = wait_for_still(page)
    command(page, "docmanager:save")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    still.wait_for(state="visible")
    page.screenshot(path=tmp_path / "reopened.png")


def test_fast_clicks_and_running_the_cell_again_leave_one_panel_and_no_loop(run_all):
    code = """
import gc, threading, workbench as wb
display(wb.ui.TrainingPanel(wb.Autoencoder(), wb.datasets.movielens(), epochs=10**6))
gc.collect()
panels = sum(type(thing) is wb.ui.TrainingPanel for thing in gc.get_objects())
print("left:", panels, sum(thread.name == "workbench-panel" for thread in threading.enumerate()))
"""
    page, _ = run_all("again", notebook_of(code))
    for button in ["Start", "Start", "Stop", "Step", "Reset", "Start"] * 4:
        page.locator(".wb-panel").get_by_role("button", name=button).dispatch_event("click")
    status(page, r"^Training.*epoch \d\d")
    command(page, "notebook:run-all-cells")
    assert page.locator(".jp-OutputArea pre", has_text="left:").inner_text().strip() == "left: 1 0"
    page.locator(".wb-panel").get_by_role("button", name="Step").click()
    status(page, "^Finished.*epoch 1,")


def test_the_profile_panel(run_all, tmp_path):
    code = """
import workbench as wb
wb.ui.ProfilePanel(wb.read_profile(wb.datasets.profile("dsstne-movielens")))
"""
    page, _ = run_all("profile", notebook_of(code))
    panel, names = page.locator(".wb-panel"), page.locator(".wb-profile td:last-child")
    set_theme(page, "Light")
    status(page, "56 of 56")
    assert "Copy call is waiting" in panel.locator(".wb-findings").inner_text()
    page.screenshot(path=tmp_path / "light.png")

    set_theme(page, "Dark")
    panel.locator(".wb-sort-by select").select_option("Calls")
    panel.locator(".wb-filter input").fill("sgemm")
    status(page, "4 of 56")
    assert names.first.inner_text() == "maxwell_sgemm_128x128_raggedMn_nt"
    page.screenshot(path=tmp_path / "dark.png")

    panel.locator(".wb-filter input").fill("")
    panel.locator(".wb-paste-a-log textarea").fill(LOG)
    status(page, "2 of 2")
    assert names.all_inner_texts() == [HOSTILE, "slow"]
    assert panel.locator("img").count() == 1
    wait_for_still(page)
