"""One suite for both devices. With no GPU its cases skip, unless WORKBENCH_DEVICE asks for one."""

import os

import pytest

from workbench.runtime import DeviceError, select_device


@pytest.fixture
def gpu():
    try:
        return select_device("cuda")
    except DeviceError as error:
        if os.environ.get("WORKBENCH_DEVICE", "").startswith("cuda"):
            raise
        pytest.skip(str(error))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
