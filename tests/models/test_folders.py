"""A local model finds its own companions, and never another model's."""

import os

import pytest

from pyllmtp.load.engine_files import find_with_profile
from pyllmtp.models import file as model_file


@pytest.fixture
def companions(tmp_path):
    """Lays out `files` in one folder, and gives the head and the projector of the first."""

    def find(files):
        root = tmp_path / "models"
        for name, file in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).symlink_to(file)
        engine_files, _ = find_with_profile(root / next(iter(files)), {})
        found = engine_files.head, engine_files.projector
        return [file and file.path.relative_to(root).as_posix() for file in found]

    return find


def test_companions_go_by_the_models_name(companions, stubs):
    files = {}
    for model in "A-4B", "A-4B-Coder", "A", "B-4B":
        files |= {f"{model}-UD-Q4_K_XL.gguf": stubs.model(), f"mtp-{model}-Q8_0.gguf": stubs.head()}
        files[f"mmproj-{model}-F16.gguf"] = stubs.projector()
    assert companions(files) == ["mtp-A-4B-Q8_0.gguf", "mmproj-A-4B-F16.gguf"]


def test_another_models_companions_are_left_even_if_they_would_load(companions, stubs):
    files = {"A-Q8_0.gguf": stubs.model(), "mtp-B-Q8_0.gguf": stubs.head()}
    files |= {"mmproj-B.gguf": stubs.projector(), "mmproj-F16.gguf": stubs.projector(name="B")}
    assert companions(files) == [None, None]


def test_a_renamed_model_is_known_by_its_header(companions, stubs):
    files = {"model.gguf": stubs.model(name="A 4B"), "mtp-A-4B.gguf": stubs.head()}
    assert companions(files | {"B.gguf": stubs.model()}) == ["mtp-A-4B.gguf", None]


@pytest.mark.parametrize(
    ("neighbour", "claimed", "attached"),
    [("A-Q8_0", None, True), ("B-Q8_0", None, False), ("B-Q8_0", "A", True)],
)
def test_a_projector_whose_file_name_names_no_model(
    companions, stubs, log, neighbour, claimed, attached
):
    files = {"A-Q4_K_M.gguf": stubs.model(), f"{neighbour}.gguf": stubs.model()}
    _, projector = companions(files | {"mmproj-F16.gguf": stubs.projector(name=claimed)})
    assert bool(projector) == attached == ("give it as mmproj" not in log.text)


def test_a_copy_of_a_repository(companions, stubs):
    shards = (f"UD-Q8_K_XL/A-UD-Q8_K_XL-0000{number}-of-00002.gguf" for number in (1, 2))
    files = dict(zip(shards, stubs.shards(), strict=True))
    files |= {"MTP/A-Q8_0-MTP.gguf": stubs.head(), "mmproj-F16.gguf": stubs.projector()}
    assert companions(files) == ["MTP/A-Q8_0-MTP.gguf", "mmproj-F16.gguf"]


def test_other_folders_are_not_searched(companions, stubs):
    files = {"mine/A.gguf": stubs.model(), "mtp-A.gguf": stubs.head()}
    assert companions(files | {"mine/old/mtp-A.gguf": stubs.head()}) == [None, None]


@pytest.mark.parametrize(("architecture", "advice"), [("gemma4", "Unsloth"), ("llama", None)])
def test_a_head_is_missed_only_in_a_family_that_has_one(stubs, architecture, advice):
    problem = find_with_profile(stubs.model(architecture=architecture), {})[0].head_problem
    assert advice in problem if advice else problem is None


def test_a_big_folder_with_damaged_files_costs_few_reads(companions, stubs, tmp_path, monkeypatch):
    read, paths = model_file._checked_header, []
    monkeypatch.setattr(model_file, "_checked_header", lambda p: paths.append(p.name) or read(p))
    (tmp_path / "models/mtp-A-Q4_1.gguf").mkdir(parents=True)
    os.mkfifo(tmp_path / "models/mtp-A-Q4_K.gguf")
    junk, files = stubs.raw(b"GGUF and then junk"), {"A-Q4_0.gguf": stubs.model()}
    files |= {f"{kind}X{i}-Q4_0.gguf": junk for i in range(300) for kind in ("", "mtp-", "mmproj-")}
    files |= {"mtp-A-Q4_0.gguf": junk, "mtp-A-Q5_0.gguf": tmp_path / "absent"}
    assert companions(files | {"mtp-A-Q8_0.gguf": stubs.head()}) == ["mtp-A-Q8_0.gguf", None]
    assert {*paths} == {"A-Q4_0.gguf", "mtp-A-Q4_0.gguf", "mtp-A-Q8_0.gguf"}
