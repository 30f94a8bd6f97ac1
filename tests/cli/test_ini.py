"""llama.cpp's INI dialect, and the translation's invariants."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.config.importers.ini import parse_ini
from paceline.config.importers.llama_cpp import import_llama_cpp
from paceline.config.importers.llama_options import OPTIONS
from paceline.config.settings import ConfigError, Settings


def text_without(letters):
    return st.text(st.characters(codec="utf-8", exclude_characters=letters + "\r\n"), max_size=12).map(
        str.strip
    )


blanks = st.text(" \t", max_size=2)
comments = st.just("") | st.builds("{}{}".format, st.sampled_from(";#"), text_without(""))
keys = st.from_regex(r"[A-Za-z_][A-Za-z0-9_.-]{0,8}", fullmatch=True)
names = text_without("]").filter(bool)


@given(
    st.lists(st.tuples(names, st.lists(st.tuples(keys, text_without(";#")), max_size=3)), max_size=3),
    st.data(),
)
def test_spacing_and_comments_change_nothing(sections, data):
    def line(*parts):
        return "".join(data.draw(blanks) + part for part in (*parts, data.draw(comments)))

    lines = []
    for name, pairs in sections:
        lines += [line(), line("[", name, "]"), *(line(key, "=", value) for key, value in pairs)]
    unnamed, *parsed = parse_ini("\n".join(lines))
    assert not unnamed.pairs
    assert [(one.name, [pair[:2] for pair in one.pairs]) for one in parsed] == sections
    assert all(pair.key in lines[pair.line - 1] for one in parsed for pair in one.pairs)


@given(st.text("[]=;#ab \t\n*", max_size=30))
def test_every_line_is_read_or_refused(text):
    lines = [line.strip() for line in text.split("\n")]
    try:
        sections = parse_ini(text)
    except ConfigError as error:
        assert lines[int(str(error).split()[1]) - 1]
    else:
        assert sum(1 + len(one.pairs) for one in sections) - 1 == sum(line[:1] not in ";#" for line in lines)


values = st.sampled_from(["0", "1", "-1", "4", "0.5", "true", "off", "q8_0", "none", "{}", "nan", "9" * 30])
pairs = st.lists(
    st.tuples(st.sampled_from([*OPTIONS, "unheard-of"]), values | text_without(";#")), max_size=8
)


@given(st.lists(st.tuples(st.sampled_from(["*", "a"]) | names, pairs), min_size=1, max_size=4))
def test_any_preset_becomes_valid_settings_and_no_unknown_key_goes_unreported(sections):
    lines = [line for name, own in sections for line in (f"[{name}]", *(f"{k} = {v}" for k, v in own))]
    try:
        imported = import_llama_cpp(parse_ini("\n".join(lines)))
    except ConfigError as error:
        assert "no settings" in str(error)
        return
    for model in imported.models.values():
        model.problem = None
    assert (
        Settings.model_validate(tomllib.loads(imported.toml())).models.keys() - {"*"}
        == imported.models.keys()
    )
    left = {key for table in (imported.top, *imported.models.values()) for key in table.left}
    assert all(
        f"unheard-of (line {n})" in left for n, line in enumerate(lines, 1) if line.startswith("unheard")
    )


@pytest.mark.parametrize(
    ("text", "top", "own", "left"),
    [
        ("[*]\nc=4096\n[a]\nc=0\n[b]", {}, {}, []),  # a section cannot unset the top level
        ("[*]\nc=4096\n[a]\nLLAMA_ARG_CTX_SIZE=512", {"max_context": 4096}, {"max_context": 512}, []),
        ("[a]\nc=4096\nnp=4\nkvu=on", {}, {"max_context": 4096, "max_parallel": 4}, []),
        ("[a]\ntemp=1\ntemp=0.5", {}, {"temperature": 0.5}, ["temp (line 2)"]),
        ("[a]\nctx-size=1\nc=2", {}, {"max_context": 1}, ["c (line 3)"]),
        ("[a]\ntop-k=5\n[a]\nmin-p=0.1", {}, {"min_p": 0.1}, ["top-k (line 2)"]),
        ("[a]\nnocb=1\nLLAMA_ARG_NO_CACHE_PROMPT=0", {}, {"disable": ["batching"]}, []),
        ("[a]\nreasoning=off\nreasoning-budget=-1", {}, {"enable_thinking": False}, []),
        (
            "[a]\nCtx_Size='64'\nTEMP=\"0.5\"\nC=ff",
            {},
            {"max_context": 64, "temperature": 0.5},
            ["C (line 4)"],
        ),
        ("[a]\ntemp=0,7\nctk=q8_0\nctv=f32", {}, {"key_bits": 8}, ["temp (line 2)", "ctv (line 4)"]),
        ("[a]\nctk=q4_0\nctv=q5_1", {}, {"key_bits": 4, "value_bits": 5}, []),
        ("[*]\nctk=q8_0\nctv=q8_0\n[a]\nctv=f16", {}, {"key_bits": 8}, []),
        ("[a]\nno-mmproj=true\njinja=true", {}, {"mmproj": "none"}, []),
        ("[a]\nhf=o/m:Q8_0\nhff=big/m.gguf", {}, {"path": "o/m/big/m.gguf"}, []),
        ("[a]\nhf=o/m\nhfd=o/m\nspec-type=draft-mtp", {}, {"path": "o/m", "draft_model": ["o/m:mtp"]}, []),
        ("[a]\nspec-type=draft-dflash", {}, {"draft_kind": "dflash"}, []),
        ("[a]\ntop-k=-1\nchat-template=chatml", {}, {"top_k": 0, "chat_template": "chatml"}, []),
        ("[a]\nchat-template=zephyr", {}, {}, ["chat-template (line 2)"]),
        ("[a]\nreasoning-effort=high", {}, {"chat_template_kwargs": {"reasoning_effort": "high"}}, []),
        ("[a]\nrepeat-penalty=1.1", {}, {"repetition_penalty": 1.1, "repeat_last_n": 64}, []),
        ("[a]\nrepeat-last-n=8\nrepeat-penalty=2", {}, {"repetition_penalty": 2, "repeat_last_n": 8}, []),
        ("[a]\nspec-type=draft-simple\nmd=/small.gguf", {}, {"draft_model": ["/small.gguf"]}, []),
        ("[a]\nspec-type=draft-simple", {}, {}, ["spec-type (line 2)"]),
        ("[a]\nspec-type=draft-medusa\nmd=/m.gguf", {}, {"draft_model": ["/m.gguf"]}, ["spec-type (line 2)"]),
    ],
)
def test_presets_mean_what_they_do_in_llama_cpp(text, top, own, left):
    imported = import_llama_cpp(parse_ini(text))
    assert (imported.top.values, imported.models["a"].values, list(imported.models["a"].left)) == (
        top,
        own,
        left,
    )
