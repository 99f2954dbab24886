"""The sparse denoising autoencoder recommender, its baseline and its metrics."""

from workbench.autoencoder.evaluation import evaluate
from workbench.autoencoder.model import Autoencoder
from workbench.autoencoder.ranking import Popularity

__all__ = ["Autoencoder", "Popularity", "evaluate"]
