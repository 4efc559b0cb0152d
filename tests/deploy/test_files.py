"""The compose file, the systemd unit and the workflow, as far as a test can go with no daemon."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.makers import ROOT, synthetic
from tests.programs import program
from tests.server.running import client_for, launched

CONTAINERFILE = (ROOT / "Containerfile").read_text()
TARGETS = set(re.findall(r"^FROM server AS (\w+)", CONTAINERFILE, re.M))
UNIT = (ROOT / "deploy/pyllmtp.service").read_text()


def compose(**variables):
    command = [program("docker-compose"), "-f", ROOT / "deploy/compose.yaml", "--profile", "*"]
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run([*command, "config", "--format", "json"], env=env, capture_output=True)


def test_compose_has_a_service_on_loopback_for_each_image():
    services = json.loads(compose(MODEL="demo", RENDER_GID="992").stdout)["services"]
    assert services.keys() == TARGETS == {"cpu", "cuda", "rocm", "vulkan"}
    for name, service in services.items():
        build, (port,), (volume,) = service["build"], service["ports"], service["volumes"]
        assert Path(build["context"], build["dockerfile"]).is_file() and build["target"] == name
        assert service["command"] == ["demo"] and port["host_ip"] == "127.0.0.1"
        assert f"EXPOSE {port['target']}\n" in CONTAINERFILE
        assert f"VOLUME {volume['target']}\n" in CONTAINERFILE
    assert services["rocm"]["group_add"] == ["992"]
    assert b"Set MODEL" in compose().stderr


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "pyllmtp.service"
    unit.write_text(UNIT.replace("/opt/pyllmtp/bin", str(Path(sys.executable).parent)))
    run = subprocess.run(
        [program("systemd-analyze"), "verify", unit], capture_output=True, text=True
    )
    assert not run.returncode and unit.name not in run.stderr, run.stderr


def test_the_units_command_serves_from_the_manuals_variables_and_stops_cleanly(tmp_path):
    manual = (ROOT / "docs/guides/deploy.md").read_text()
    variables = dict(re.findall(r"^(LLAMA_\w+)=(.*)", manual, re.M))
    assert variables.pop("LLAMA_ARG_HF_REPO")
    variables |= {"LLAMA_ARG_MODEL": str(synthetic()), "LLAMA_ARG_CTX_SIZE": "512"}
    env = os.environ | variables | {"HOME": str(tmp_path), "LLAMA_ARG_PORT": "0"}
    flags = re.search(r"^ExecStart=\S+/pyllmtp serve(.*)", UNIT, re.M)[1].split()
    with launched(*flags, env=env, cwd=tmp_path) as process, client_for(process.url) as http:
        assert http.post("/completion", json={"prompt": "Hi", "n_predict": 2}).is_success
        process.terminate()
        assert process.wait(15) == 0  # or systemd would call the service failed


def test_the_workflow_is_valid_and_builds_each_image():
    workflow = ROOT / ".github/workflows/release.yml"
    subprocess.run([program("actionlint"), workflow], cwd=ROOT, check=True)
    assert f"target: [{', '.join(sorted(TARGETS))}]" in workflow.read_text()
