import os
from contextlib import closing

import pytest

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
        return {"devices": request.param}, ["-dev", request.param]
    endpoint = request.getfixturevalue("workers")[0].endpoint
    return {"rpc": endpoint, "devices": choose_devices(None, [endpoint])[0].name}, [
        "--rpc",
        endpoint,
        "-dev",
        "RPC0",
    ]
