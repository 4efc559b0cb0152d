import os
import warnings
from contextlib import closing

import pytest

from pyllmtp import PlacementWarning
from pyllmtp.llama.devices import choose_devices, local_devices
from tests.devices.workers import Worker

GPUS = [device.name for device in local_devices() if "GPU" in device.kind]
assert GPUS or not os.environ.get("REQUIRE_GPU"), "This build sees no GPU. Run `pyllmtp doctor`."


@pytest.fixture(scope="package")
def workers():
    with closing(Worker()) as first, closing(Worker()) as second:
        yield [first, second]


@pytest.fixture(params=["worker", *GPUS])
def device(request):
    """Engine options, and llama-server's flags, for one device that is not the CPU."""
    if request.param != "worker":
        # Mesa's software device really does refuse the output matrix: its buffers end at 128 MB,
        # and llama.cpp asks it about 512 tokens at once.
        warnings.filterwarnings("ignore", r"(output|token_embd)\.weight", PlacementWarning)
        return {"devices": request.param}, ["-dev", request.param]
    endpoint = request.getfixturevalue("workers")[0].endpoint
    return {"rpc": endpoint, "devices": choose_devices(None, [endpoint])[0].name}, [
        "--rpc",
        endpoint,
        "-dev",
        "RPC0",
    ]


@pytest.fixture
def whole_device(device):
    """The same, with the output matrix on the device even if llama.cpp would leave it off."""
    options, flags = device
    if "rpc" in options:
        return device
    rule = rf"^output\.weight={options['devices']}"
    return options | {"override_tensor": rule}, [*flags, "-ot", rule]
