import json

import pytest
import typer
from typer.testing import CliRunner

from paceline.cli.train import train as command
from paceline.config.settings import ConfigError

ROOMS, STATES = ["kitchen", "garage", "hall"], ["on", "off"]
SCHEMA = {
    "type": "object",
    "properties": {"room": {"enum": ROOMS}, "state": {"enum": STATES}},
    "required": ["room", "state"],
    "additionalProperties": False,
}


@pytest.fixture(scope="session")
def commands(tmp_path_factory):
    """A random model's free text has next to no pattern to learn, so its answers are given a schema."""
    answer = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    rows = [
        {
            "messages": [
                {"role": "system", "content": "You control a house."},
                {
                    "role": "user",
                    "content": f"Turn {STATES[index % 2]} light {index} in the {ROOMS[index % 3]}",
                },
            ],
            "response_format": answer,
            "max_tokens": 32,
            "thinking_budget": 4,
        }
        for index in range(30)
    ]
    path = tmp_path_factory.mktemp("data") / "commands.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """Runs the command in this process. A mistake of the user's is raised."""
    app, shared_home = typer.Typer(), tmp_path_factory.mktemp("home")
    app.command()(command)

    def run(model, kind, output, *flags, home=shared_home, env=None, code=0):
        words = ["--model", model, "--kind", kind, "--output", output, *flags]
        environment = {"PACELINE_HOME": str(home)} | (env or {})
        result = CliRunner().invoke(app, list(map(str, words)), env=environment, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture(scope="session")
def refusal(train):
    def run(*words, **options):
        with pytest.raises(ConfigError) as caught:
            train(*words, **options)
        return str(caught.value)

    return run
