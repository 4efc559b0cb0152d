"""`pyllmtp convert`, on real checkpoints and on a synthetic one with an MTP head."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from pyllmtp import ModelLoadError
from pyllmtp.cli import main
from pyllmtp.models import demo
from pyllmtp.models.file import ModelFile
from tests.conftest import load, user
from tests.makers import granite
from tests.programs import package


@pytest.fixture
def convert(tmp_path, capsys, monkeypatch):
    package("torch")
    monkeypatch.setattr("pyllmtp.cli.convert.on_termination", lambda _: None)

    def run(source, *flags):
        """The file, or else the error."""
        failed = main(["convert", str(source), "--out", str(tmp_path / "out"), *flags])
        said = capsys.readouterr()
        return said.err if failed else Path(said.out.strip())

    yield run
    shutil.rmtree(tmp_path)  # pytest would keep the gigabytes


@pytest.fixture
def qwen(tmp_path):
    """A tiny Qwen3.5 with random weights, SmolLM2's tokenizer, and a head named as Qwen's is."""
    torch, transformers = package("torch"), package("transformers")
    sizes = {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 256}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "mtp_num_hidden_layers": 1}
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**sizes))
    tensors = model.state_dict()
    layer = {name: t for name, t in tensors.items() if name.startswith("model.layers.3.")}
    tensors |= {
        name.replace("model.layers.3", "mtp.layers.0"): t.clone() for name, t in layer.items()
    }
    for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        tensors[f"mtp.{name}.weight"] = torch.zeros(256)
    tensors["mtp.fc.weight"] = torch.randn(256, 512) / 20
    model.save_pretrained(folder := tmp_path / "My Qwen", state_dict=tensors)
    for file in Path(snapshot_download(demo.REPO, allow_patterns="tokenizer*")).glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    return folder


@pytest.mark.parametrize(("repo", "quant"), [(demo.REPO, "Q4_K_M"), (granite.REPO, "Q4_0")])
def test_a_real_model_answers_after_it(convert, repo, quant):
    file = convert(repo, "--quant", quant)
    assert [*file.parent.iterdir()] == [file.with_name(f"{repo.partition('/')[2]}-{quant}.gguf")]
    assert f"q{quant[1:4]}" in ModelFile.read(file).tensor_types.values()
    with load(file) as engine:
        answer = engine.chat([user("What is the capital of France?")], temperature=0, max_tokens=16)
    assert "Paris" in answer.text
    assert "exists" in convert(repo, "--quant", quant)


def test_the_head_is_kept_and_drafts(convert, qwen):
    with load(convert(qwen, "--quant", "q8_0"), spec_type="draft-mtp", adaptive=False) as engine:
        assert engine.generate("Hi", max_tokens=8, seed=1).stats.drafted_by_source["head"]


def test_a_bad_checkpoint_is_named_runs_no_code_and_leaves_nothing(convert, qwen, tmp_path):
    assert "is no checkpoint" in convert(tmp_path)
    (qwen / "own.py").write_text(f"open({str(tmp_path / 'out/ran')!r}, 'w')")
    for name, more in {
        "config.json": {"architectures": ["ChatGLMModel"], "num_layers": 4},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Own", None]}},
    }.items():
        (qwen / name).write_text(json.dumps(json.loads((qwen / name).read_text()) | more))
    assert "Converting failed" in convert(qwen) and not [*(tmp_path / "out").iterdir()]


def test_a_load_of_safetensors_names_the_command(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")
    for path in file, tmp_path:
        with pytest.raises(ModelLoadError, match=f"pyllmtp convert {tmp_path}"):
            load(path)
