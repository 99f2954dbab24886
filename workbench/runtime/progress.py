"""The bar that a job shows once it has run for two seconds."""

from tqdm import tqdm


def progress_bar(total: int, unit: str, shown: bool, done: int = 0) -> tqdm:
    return tqdm(total=total, initial=done, unit=unit, delay=2, leave=False, disable=not shown)
