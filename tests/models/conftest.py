import logging
import shutil
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from tests.makers.stubs import Stubs
from tests.models.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub and an empty cache, for this process and for those that it starts."""
    server, home = MockHub(), tmp_path / "huggingface"
    server.cache = home / "hub"
    for name in (
        "HF_TOKEN",
        "HUGGING_FACE_HUB_TOKEN",
        "HF_HUB_OFFLINE",
        "TRANSFORMERS_OFFLINE",
        "LLAMA_CACHE",
        "MODEL_ENDPOINT",
    ):
        monkeypatch.delenv(name, raising=False)
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": home, "HF_HUB_CACHE": server.cache}
    variables |= {"HF_TOKEN_PATH": home / "token", "HF_HUB_DISABLE_TELEMETRY": 1}
    for name, value in (variables | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    # huggingface_hub read the environment when it was imported.
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 1 << 16,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, name, value, raising=False)  # old versions copy some
    no_waiting = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})  # between retries
    for module in (
        "huggingface_hub.file_download",
        "huggingface_hub.utils._http",
        "pyllmtp.models.hub",
    ):
        monkeypatch.setattr(f"{module}.time", no_waiting)
    yield server
    server.stop()
    shutil.rmtree(home, ignore_errors=True)  # pytest keeps its folders, and models are large


@pytest.fixture
def stubs(tmp_path):
    yield Stubs(tmp_path / "stubs")
    shutil.rmtree(tmp_path / "stubs")


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "pyllmtp")
    caplog.set_level(logging.CRITICAL, "pyllmtp.llama")
    caplog.handler.setLevel(logging.INFO)
    return caplog
