"""Training on the GPU: an optimiser as kernels/optimizers.cuh reads it."""

import math

from workbench.training.optimizers import Optimizer


def optimizer_fields(optimizer: Optimizer) -> list[float]:
    """The nine floats of `struct Optimizer`."""
    fields = [optimizer.lr, optimizer.weight_decay, optimizer.l1]
    for decay in optimizer.decays:
        fields += [decay, 1 - decay, math.log(decay) if decay else -math.inf]
    return fields
