"""Drives the tutorials' panels in real JupyterLab. Screenshots go to pytest's temporary folder."""

import re

import nbformat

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
    page.evaluate(
        "jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})"
    )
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


def test_the_distance_panel_in_the_dark_theme(run_all, tmp_path):
    page, _ = run_all("distances", notebook_of("import workbench as wb\nwb.ui.DistancePanel()"))
    page.evaluate(
        "jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})"
    )
    status(page, r"\(7 of 150\)")
    page.locator(".wb-metric select").select_option("euclidean")
    status(page, r"\(13 of 150\)")
    page.locator("#jupyterlab-splash").wait_for(state="detached")
    page.screenshot(path=tmp_path / "distances.png")


def test_running_a_cell_again_frees_its_earlier_panel(run_all):
    code = """
import gc, workbench as wb
display(wb.ui.DistancePanel())
gc.collect()
print("panels:", sum(type(thing) is wb.ui.DistancePanel for thing in gc.get_objects()))
"""
    page, _ = run_all("again", notebook_of(code))
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    assert page.locator(".jp-OutputArea pre", has_text="panels:").inner_text().split()[1] == "1"
    page.locator(".wb-metric select").select_option("euclidean")
    status(page, r"\(13 of 150\)")
