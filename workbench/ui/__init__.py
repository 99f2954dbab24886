"""Plots, panels and cell magics. A plot is a matplotlib Figure that shows itself in a notebook."""

from workbench.ui.distance_panel import DistancePanel
from workbench.ui.distance_plots import heatmap, nearest
from workbench.ui.training_panel import TrainingPanel
from workbench.ui.training_plots import curves, sweep_heatmap

__all__ = ["DistancePanel", "TrainingPanel", "curves", "heatmap", "nearest", "sweep_heatmap"]
