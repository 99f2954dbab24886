"""The `workbench` command."""

import argparse
import os
import runpy
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import workbench
from workbench.resources import resource_dir

TOUR = "00_tour.ipynb"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="workbench", description="GPU experiments in JupyterLab.")
    parser.add_argument("--version", action="version", version=workbench.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("devices", help="list the devices, and say why any is unusable")
    lab = commands.add_parser(
        "lab",
        help="copy the tutorials to a folder and open JupyterLab there",
        epilog="Other options go to JupyterLab; write them as --port=8890.",
    )
    lab.add_argument("folder", nargs="?", type=Path, default="workbench-notebooks", metavar="DIR")
    lab.add_argument("--ip", default="127.0.0.1", help="where to listen (default: %(default)s)")
    explain = commands.add_parser("explain", help="show a profiler's log, and what it means")
    explain.add_argument("log", metavar="LOG")
    run = commands.add_parser("profile", help="run a Python script, and show where the time went")
    run.add_argument("--trace", type=Path, metavar="FILE", help="also save a trace for Perfetto")
    run.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")
    options, extra = parser.parse_known_args(arguments)
    if options.command == "lab":
        open_lab(options.folder.expanduser().resolve(), [f"--ip={options.ip}", *extra])
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    elif options.command == "profile":
        profile_script(options.script, options.trace and options.trace.resolve())
    elif options.command == "explain":
        explain_log(options.log)
    else:
        print_devices()


def explain_log(path: str) -> None:
    try:
        profile = workbench.read_profile(path)
    except (OSError, ValueError) as error:
        sys.exit(f"workbench: {error}")
    if profile.note:
        sys.exit(f"workbench: {path}: {' '.join(profile.notes)}")
    print(f"{profile}\n\n{profile.findings()}")


def profile_script(command: list[str], trace: Path | None) -> None:
    """Runs it as `python` would. However it ends, the table is shown and its status is kept."""
    script = Path(command[0])
    if not script.is_file():
        sys.exit(f"workbench: there is no script {script}")
    if trace and not trace.parent.is_dir():
        sys.exit(f"workbench: there is no folder {trace.parent} for the trace")
    if trace and (trace.suffix == ".py" or trace.is_dir()):
        sys.exit(f"workbench: --trace takes a file to write, such as trace.json, not {trace}")

    def report() -> None:
        print(profile if profile.note else f"{profile}\n\n{profile.findings()}")
        if trace and not profile.note:
            profile.save_trace(trace)

    with ExitStack() as ending, ExitStack() as capture:
        try:
            profile = capture.enter_context(workbench.profile())
        except (RuntimeError, ValueError) as error:
            sys.exit(f"workbench: {error}")
        ending.callback(report)
        sys.argv, sys.path[0] = command, str(script.resolve().parent)
        runpy.run_path(str(script.absolute()), run_name="__main__")


def print_devices() -> None:
    for row in workbench.devices().itertuples():
        print(f"{row.device:<8}{'usable' if row.usable else 'not usable':<12}{row.model}".rstrip())
        if row.note:
            print(f"{'':<8}{row.note}")


def open_lab(folder: Path, jupyter_options: Sequence[str]) -> None:
    if not find_spec("jupyterlab"):
        sys.exit('workbench: JupyterLab is not installed; run: pip install "jupyterlab>=4.4,<5"')
    try:
        copy_tutorials(folder)
    except OSError as error:
        sys.exit(f"workbench: cannot put the tutorials in {folder}: {error}")
    from jupyter_core.paths import jupyter_data_dir
    from jupyterlab.labapp import LabApp

    start = [f"--ServerApp.root_dir={folder}", f"--LabApp.default_url=/lab/tree/{TOUR}"]
    with TemporaryDirectory() as scratch:
        try:
            Path(jupyter_data_dir()).mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=jupyter_data_dir()).close()
        except OSError:  # a read-only home, where Jupyter would not start
            os.environ["JUPYTER_DATA_DIR"] = scratch
            start.append(f"--LabApp.workspaces_dir={scratch}")
        LabApp.launch_instance([*start, *jupyter_options])


def copy_tutorials(folder: Path) -> None:
    """Copies those that are missing, so that nobody's edits are lost."""
    folder.mkdir(parents=True, exist_ok=True)
    for tutorial in resource_dir("notebooks").glob("*.ipynb"):
        if not (folder / tutorial.name).exists():
            shutil.copyfile(tutorial, folder / tutorial.name)
