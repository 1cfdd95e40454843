"""Kernel names spell their parameters, so that a table's row alone rebuilds its kernel."""

import re
import string
from collections.abc import Mapping, Sequence


class NameFormat:
    """A `str.format` pattern that can be read back. Fields are numbers unless `words` has them."""

    def __init__(self, pattern: str, **words: Sequence[str]) -> None:
        self.pattern = pattern
        self.words = words
        self.fields: list[str] = []
        expression = ""
        for literal, name, _, _ in string.Formatter().parse(pattern):
            expression += re.escape(literal)
            if name in self.fields:
                expression += f"(?P={name})"
            elif name:
                self.fields.append(name)
                choices = "|".join(map(re.escape, words.get(name, ()))) or "0|[1-9][0-9]{0,4}"
                expression += f"(?P<{name}>{choices})"
        self._expression = re.compile(expression)

    def format(self, parameters: Mapping[str, int | str]) -> str:
        return self.pattern.format_map(parameters)

    def parse(self, name: str) -> dict[str, int | str] | None:
        match = self._expression.fullmatch(name)
        if not match:
            return None
        return {k: v if k in self.words else int(v) for k, v in match.groupdict().items()}
