"""Writing a file in one step."""

import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory


def write_atomically(path: str | os.PathLike[str], parts: Iterable[bytes | memoryview]) -> None:
    """A crash, or another process, finds the whole of the old file or the whole of the new."""
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its folder does not exist")
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():  # a private file stays private
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
