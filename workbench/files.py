"""Writing a file in one step."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a draft to fill. A crash, or another process, finds the whole old file or the new."""
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its folder does not exist")
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        (draft := Path(folder, path.name)).touch()
        mode = (path if path.is_file() else draft).stat().st_mode  # a private file stays private
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def write_atomically(path: str | os.PathLike[str], parts: Iterable[bytes | memoryview]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(parts)
