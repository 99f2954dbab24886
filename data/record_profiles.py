"""Records the profile that the tutorials show where there is no GPU. It needs a GPU itself."""

import argparse
from pathlib import Path

import workbench as wb


def record_autoencoder(folder: Path) -> None:
    """DSSTNE's training: ten epochs on data of MovieLens-20M's shape."""
    data = wb.datasets.synthetic_movielens()
    wb.Autoencoder.dsstne(device="cuda").fit(data, epochs=1)  # compiles and loads the kernels
    with wb.profile("cuda") as prof:
        wb.Autoencoder.dsstne(device="cuda").fit(data, epochs=10)
    if prof.note or prof.dropped:
        raise SystemExit(" ".join(prof.notes))
    (folder / "workbench-autoencoder.txt").write_text(f"{prof}\n", "utf-8")
    print(f"{prof}\n\n{prof.findings()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "profiles")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    record_autoencoder(folder)
