"""Which way a model writes its calls, judged from its chat template."""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal


@dataclass(frozen=True)
class CallFormat:
    name: str
    syntax: Literal["xml", "json", "library"]
    start: str = "<tool_call>"
    end: str = "</tool_call>"  # empty if a call runs to the end of the answer
    native: bool = True  # the template presents the tools; otherwise our generic prompt does
    short_ids: bool = False  # the template insists on ids of nine characters
    parse: Callable[[str, list[dict[str, Any]]], Any] | None = None


XML = CallFormat("qwen-xml", "xml")
HERMES = CallFormat("hermes", "json")
GENERIC = CallFormat("generic", "json", native=False)

# mlx-lm's parser for each format, and what a template of that format contains.
_LIBRARY_SIGNS = {
    "minimax_m2": "<minimax:tool_call>",
    "gemma4": "<|tool_call>",
    "function_gemma": "<start_function_call>",
    "longcat": "<longcat_tool_call>",
    "glm47": "<arg_key>",
    "kimi_k2": "<|tool_calls_section_begin|>",
    "minicpm5": '<param name="',
    "mistral": "[TOOL_CALLS]",
    "muse_spark": "<atem:function_calls>",
    "pythonic": "<|tool_call_start|>",
}
_PARSERS = "_paceline_mlx_lm_tool_parsers"


def detect_format(template: str, added_tokens: Container[str]) -> CallFormat:
    for name, sign in _LIBRARY_SIGNS.items():
        if sign in template:
            return library_format(name)
    if "<tool_call>" in template:
        return XML if "<function=" in template else HERMES
    if "<|tool_call_start|>" in added_tokens:
        return library_format("pythonic")
    if all(token in added_tokens for token in ("<|open|>", "<|sep|>", "<|close|>")):
        return library_format("kimi_k3")
    return GENERIC


def library_format(name: str) -> CallFormat:
    parser = _library_parser(name)
    start, end, parse = parser.tool_call_start, parser.tool_call_end, parser.parse_tool_call
    return CallFormat(name, "library", start, end, short_ids=name == "mistral", parse=parse)


def _library_parser(name: str) -> ModuleType:
    """The parsers need no MLX, but `import mlx_lm` would load it. So their folder gets a name of its own."""
    if _PARSERS not in sys.modules:
        library = importlib.util.find_spec("mlx_lm")
        assert library and library.origin
        package = importlib.machinery.ModuleSpec(_PARSERS, None, is_package=True)
        package.submodule_search_locations = [str(Path(library.origin).with_name("tool_parsers"))]
        sys.modules[_PARSERS] = importlib.util.module_from_spec(package)
    return importlib.import_module(f"{_PARSERS}.{name}")
