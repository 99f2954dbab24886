"""Distances between time series: all pairs, and nearest neighbours."""

from workbench.distances.api import cdist, knn, pdist

__all__ = ["cdist", "knn", "pdist"]
