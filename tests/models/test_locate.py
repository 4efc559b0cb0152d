import huggingface_hub
import pytest

from pyllmtp import ModelLoadError
from pyllmtp.models.locate import choose_file, locate

FILES = [
    "README.md",
    "mmproj-Q8_0.gguf",
    "MTP/mtp-Model-Q8_0.gguf",
    "Model-IQ4_XS.gguf",
    "Model-Q4_K_M.gguf",
    "Model-Q8_0.gguf",
    "Model-UD-Q5_K_XL.gguf",
    "BF16/Model-BF16-00002-of-00002.gguf",
    "BF16/Model-BF16-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [(None, 4), ("q8_0", 5), ("UD-Q5_K_XL", 6), ("Q5_K_XL", 6), ("BF16", 8)],
)
def test_choose_file(quant, expected):
    assert choose_file("a/b", FILES, quant) == FILES[expected]


@pytest.mark.parametrize("quant", ["F16", "Q4_K", "Q4_XS"])
def test_a_near_miss_lists_the_choices(quant):
    with pytest.raises(ModelLoadError, match=r"Model-IQ4_XS\.gguf"):
        choose_file("a/b", FILES, quant)


def test_a_repository_with_no_gguf():
    with pytest.raises(ModelLoadError, match="no GGUF"):
        choose_file("a/b", ["model.safetensors"], None)


def test_all_shards_are_downloaded_and_then_open_offline(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--a--b/snapshots/1"

    def download(repo, name):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).touch()
        return snapshot / name

    def offline(repo):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: FILES)
    assert locate("a/b:BF16") == snapshot / FILES[8]
    assert (snapshot / FILES[7]).exists()

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert locate("a/b:BF16") == snapshot / FILES[8]
    with pytest.raises(ModelLoadError, match=r"could not be downloaded.*no route"):
        locate("a/b:Q8_0")


def test_home_and_local_files_come_first(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/b").touch()
    assert locate("~/m.gguf") == tmp_path / "m.gguf"
    assert locate("a/b").samefile(tmp_path / "a/b")
