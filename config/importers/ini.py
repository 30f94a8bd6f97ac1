"""llama.cpp's dialect of INI, which configparser does not read.

Keys may come before any section, `;` and `#` start a comment even inside a value, and there is no
quoting or continuation. Unlike llama.cpp, this accepts indented lines.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.config.settings import ConfigError

UNNAMED = "default"  # llama.cpp's name for the keys above the first section
_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_PAIR = re.compile(r"([A-Za-z_][A-Za-z0-9_.-]*)\s*=([^;#]*).*")


class Pair(NamedTuple):
    key: str
    value: str
    line: int


@dataclass
class Section:
    name: str
    line: int
    pairs: list[Pair] = field(default_factory=list)


def parse_ini(text: str) -> list[Section]:
    """Everything in the file's order, repeats included. The first section is the unnamed one."""
    sections = [Section(UNNAMED, 1)]
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if (header := _HEADER.fullmatch(line)) and header[1].strip():
            sections.append(Section(header[1].strip(), number))
        elif pair := _PAIR.fullmatch(line):
            sections[-1].pairs.append(Pair(pair[1], pair[2].strip(), number))
        elif line and line[0] not in ";#":  # the line is not quoted, because it may hold a key
            hint = "; keys have no leading dashes" if line.startswith("-") else ""
            raise ConfigError(f"line {number} is neither `[model]` nor `key = value`{hint}")
    return sections
