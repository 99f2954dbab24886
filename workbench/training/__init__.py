"""What every model shares: the training loop, optimisers, checkpoints and sweeps."""

from workbench.training.loop import DivergenceError
from workbench.training.model import Model
from workbench.training.optimizers import SGD, AdaGrad, Adam, Optimizer, RMSProp
from workbench.training.sweeps import sweep

__all__ = ["SGD", "AdaGrad", "Adam", "DivergenceError", "Model", "Optimizer", "RMSProp", "sweep"]
