"""Real coding agents, each with an MCP tool, an image and a second turn, on a scripted model.

This needs the agents on PATH, so it runs only when named. npm has them as opencode-ai,
@anthropic-ai/claude-code and @openai/codex.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.chat.scripted import scripted
from tests.conftest import load
from tests.makers import made, synthetic
from tests.makers.projector import write_projector
from tests.server import screen_mcp
from tests.server.running import serving

TASK, FOLLOW_UP = "Describe screen two.", "Is it lit?"
FIRST_ANSWER, SECOND_ANSWER = "I see a tower.", "Its lamp is on."
MCP = [sys.executable, screen_mcp.__file__]


def opencode(url, home):
    model = {
        "limit": {"context": 65536, "output": 512},
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": model},
    }
    settings = {
        "model": "pyllmtp/local",
        "provider": {"pyllmtp": provider},
        "mcp": {"screen": {"type": "local", "command": MCP}},
        "autoupdate": False,
    }
    (home / "opencode.json").write_text(json.dumps(settings))
    command = ["opencode", "run"]
    return (
        [*command, TASK],
        [*command, "--continue", FOLLOW_UP],
        {"OPENCODE_DISABLE_MODELS_FETCH": "1"},
    )


def claude(url, home):
    servers = {"mcpServers": {"screen": {"command": MCP[0], "args": MCP[1:]}}}
    command = ["claude", "--mcp-config", json.dumps(servers), "--allowedTools", "mcp__screen", "-p"]
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "local",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return [*command, TASK], [*command, "--continue", FOLLOW_UP], environment


def claude_without_tool_search(url, home):
    *turns, environment = claude(url, home)
    return *turns, environment | {"ENABLE_TOOL_SEARCH": "false"}


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "local"\nmodel_provider = "pyllmtp"\n'
        '[model_providers.pyllmtp]\nname = "pyllmtp"\n'
        f'base_url = "{url}/v1"\nwire_api = "responses"\n'
        f'[mcp_servers.screen]\ncommand = "{MCP[0]}"\nargs = ["{MCP[1]}"]\n'
    )
    command = ["codex", "exec", "--skip-git-repo-check"]
    return [*command, TASK], [*command, "resume", "--last", FOLLOW_UP], {}


def call(tool, name, value):
    argument = f"<parameter={name}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function={tool}>\n{argument}\n</function>\n</tool_call>"


def answer_to(prompt):
    """What a model would write. An agent's side requests, such as for a title, have no tools."""
    tool = re.search(r'"name": "([^"]*screenshot)"', prompt)
    if tool and screen_mcp.RESULT not in prompt:
        said = call(tool[1], "screen", 2)
    elif not tool and '"name": "ToolSearch"' in prompt:  # Claude Code defers MCP tools
        said = call("ToolSearch", "query", "select:mcp__screen__screenshot")
    else:
        said = "A title" if not tool else SECOND_ANSWER if FOLLOW_UP in prompt else FIRST_ANSWER
    return f"Let me see.\n</think>\n\n{said}" if prompt.endswith("<think>\n") else said


@pytest.mark.parametrize("agent", [opencode, claude, claude_without_tool_search, codex])
def test_a_task_and_a_second_turn(agent, tmp_path, caplog):
    caplog.set_level("INFO", "pyllmtp.requests")
    engine = load(synthetic("tiny-tags"), mmproj=made(write_projector), n_ctx=65536)
    had_an_image = []

    def answer(request):
        prompt = engine.detokenize(request.prompt)
        if screen_mcp.RESULT in prompt:
            had_an_image.append(bool(request.image_chunks))
        return answer_to(prompt)

    with scripted(engine, answer), serving(engine) as url:
        *turns, variables = agent(url, tmp_path)
        variables |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        for command, expected in zip(turns, [FIRST_ANSWER, SECOND_ANSWER], strict=True):
            done = subprocess.run(
                command,
                env=variables,
                cwd=tmp_path,
                input="",
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert done.returncode == 0 and expected in done.stdout, done.stdout + done.stderr
    print(caplog.text)
    assert len(had_an_image) >= 2 and all(had_an_image)
    prompt, cached = map(int, re.findall(r"prompt (\d+) tokens \((\d+) cached", caplog.text)[-1])
    assert cached > 0.9 * prompt
