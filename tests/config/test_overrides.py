"""A model's own chat template, system prompt, stop strings and seed."""

from paceline.config.load import load_settings
from paceline.config.settings import Defaults
from paceline.server.chat import ChatRequest, Message
from paceline.server.chat.recording import chat_body
from paceline.server.pool.catalog import Catalog
from tests.support.replay import HERMES_TEMPLATE, PLAIN_TEMPLATE
from tests.support.server import serve


def test_a_profile_beats_its_model_which_beats_the_server(tiny, tmp_path):
    for name, text in (("plain", PLAIN_TEMPLATE), ("thinking", HERMES_TEMPLATE)):
        (tmp_path / f"{name}.jinja").write_text(text)
    (file := tmp_path / "paceline.toml").write_text(f"""
        seed = 1
        stop = "well, then"
        system_prompt = "Be brief."
        [models.own]
        path = "{tiny.llama}"
        [models.other]
        path = "{tiny.llama}"
        chat-template = "plain.jinja"
        stop = ["a,b", " "]
        [profiles.deep]
        model = "other"
        chat_template = "thinking.jinja"
        stop = []
        seed = -1
        [profiles.same]
        model = "other"
    """)
    catalog = Catalog(load_settings({}, file, {}), 2**32)

    def of(name):
        served = catalog.resolve(name)
        return served.chat_template, served.defaults.stop, served.defaults.seed, served.thinks

    assert of("own") == (None, ("well, then",), 1, True)
    assert of("other") == of("same") == (tmp_path / "plain.jinja", ("a,b", " "), 1, False)
    assert of("deep") == (tmp_path / "thinking.jinja", (), -1, True)
    assert catalog.resolve("deep:no-think").defaults.system_prompt == "Be brief."
    assert load_settings({}, file, {"PACELINE_STOP": "x, y"}).models["other"].stop == ("x, y",)


def test_the_flags_reach_the_model(tiny, tmp_path):
    (file := tmp_path / "mine.jinja").write_text("Mine. " + PLAIN_TEMPLATE)
    flags = ["--chat-template", file, "--system-prompt", "Be brief.", "--stop", "a, b", "--stop", "\n"]
    with serve("--model", tiny.llama, *flags, "--seed", 5) as server:
        shown = server.http.post("/api/show", json={}).json()
    assert (shown["system"], shown["parameters"]) == ("Be brief.", 'seed 5\nstop "a, b"\nstop "\\n"')
    assert "thinking" not in shown["capabilities"]


def test_a_recording_holds_the_default_system_prompt_as_a_message():
    request = ChatRequest(messages=(Message("user", ("Hi",)),), grammar='start: "a"')
    body = chat_body(request, Defaults(system_prompt="Be brief.", seed=1, stop="x"))
    assert body.pop("messages")[0] == {"role": "system", "content": "Be brief."}
    assert body == {"paceline_recording": 1, "grammar": 'start: "a"'}
