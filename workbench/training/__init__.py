"""What every model shares: the training loop, optimisers, checkpoints and sweeps."""

from workbench.training.engine import Engine
from workbench.training.model import DivergenceError, Model
from workbench.training.optimizers import SGD, AdaGrad, Adam, Optimizer, RMSProp
from workbench.training.sweeps import sweep

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "DivergenceError",
    "Engine",
    "Model",
    "Optimizer",
    "RMSProp",
    "sweep",
]
