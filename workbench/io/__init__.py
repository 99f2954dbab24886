"""File readers, the containers they return, and the bundled data sets."""

from workbench.io.interactions import Interactions
from workbench.io.ratings import read_interactions
from workbench.io.series import SeriesSet
from workbench.io.series_files import read_series

__all__ = ["Interactions", "SeriesSet", "read_interactions", "read_series"]
