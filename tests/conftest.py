import os
import re

import pytest

import vklab
from vklab.gpu.adapters import has_validation_layer, validation_messages
from vklab.kernels.names import USER_SHADERS


def pytest_addoption(parser):
    parser.addoption("--by-address", action="store_true", help="reach blocks as on NVIDIA's GPUs without validation")


@pytest.fixture(scope="session", autouse=True)
def private_tuning_folder(tmp_path_factory):
    """A developer's own tuning must neither change what the tests run nor be changed by them."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def device(request):
    """The default device under the validation layer, where any message raises."""
    assert has_validation_layer(), "the tests need the Vulkan validation layer"
    device = vklab.open_device(validate=True)
    device.passes_addresses = request.config.getoption("--by-address")
    return device


@pytest.fixture(autouse=True)
def no_validation_messages():
    """Also catch those that came when nothing was being run, such as on freeing a buffer."""
    yield
    messages = validation_messages.copy()
    validation_messages.clear()
    assert not messages


@pytest.fixture(autouse=True)
def no_named_shaders_left():
    yield
    USER_SHADERS.clear()


@pytest.fixture
def lavapipe():
    """For shaders that hang, crash or write wildly, which never run on the default device."""
    try:
        return vklab.open_device("lavapipe")
    except (ValueError, vklab.Unsupported):
        pytest.skip("hangs and crashes are tried on lavapipe only")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """An old lavapipe, such as Debian 12's, rightly refuses subgroups of 4 and very long loops."""
    try:
        return (yield)
    except vklab.Unsupported as error:
        limits = vklab.open_device().capabilities
        if limits.subgroup_clustered or not re.search("clustered operations|update Mesa", str(error)):
            raise
        pytest.skip(str(error))
