"""Opening a checkpoint of any model."""

import os

from workbench.autoencoder import Autoencoder
from workbench.networks.layers import LAYERS
from workbench.networks.model import Network
from workbench.runtime import select_device
from workbench.training import Model, checkpoint
from workbench.training.optimizers import OPTIMIZERS

MODELS: dict[str, type[Model]] = {"Autoencoder": Autoencoder, "Network": Network}


def load(path: str | os.PathLike[str], device: str | None = None) -> Model:
    """The model that `model.save(path)` wrote, on any device, ready to use or to train further."""
    select_device(device)  # a fault here is not the file's
    try:
        description, arrays = checkpoint.read(path, OPTIMIZERS | LAYERS)
        return MODELS[description["model"]]._import(description, arrays, device)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a usable checkpoint: {reason}") from error
