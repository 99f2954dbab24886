"""Plots, panels and cell magics. A plot is a matplotlib Figure that shows itself in a notebook."""

from workbench.ui.distance_panel import DistancePanel
from workbench.ui.distance_plots import heatmap, nearest
from workbench.ui.profile_panel import ProfilePanel
from workbench.ui.sweep_plots import sweep_curves, sweep_heatmap
from workbench.ui.training_panel import TrainingPanel
from workbench.ui.training_plots import curves, local_filters

__all__ = [
    "DistancePanel",
    "ProfilePanel",
    "TrainingPanel",
    "curves",
    "heatmap",
    "local_filters",
    "nearest",
    "sweep_curves",
    "sweep_heatmap",
]
