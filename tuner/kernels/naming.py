"""Writes a kernel's parameters into its name and reads them back.

A table's row can therefore rebuild its kernel from the name alone.
"""

import re
import string
from collections.abc import Mapping, Sequence

# A number has at most five digits and no leading zero, so that each kernel has only one name.
_NUMBER = "0|[1-9][0-9]{0,4}"


class NameFormat:
    """Converts between kernel names and parameters, using a `str.format` pattern.

    For example, `NameFormat("tile_{m}_{sums}", sums=("atomic", "ordered"))` parses `tile_16_atomic`
    as `{"m": 16, "sums": "atomic"}`. A field is a number unless `words` lists its values.
    """

    def __init__(self, pattern: str, **words: Sequence[str]) -> None:
        self.pattern = pattern
        self.words = words
        self.fields: list[str] = []
        expression = ""
        for literal, name, _, _ in string.Formatter().parse(pattern):
            expression += re.escape(literal)
            if name in self.fields:
                expression += f"(?P={name})"  # a repeated field must repeat its value
            elif name:
                self.fields.append(name)
                allowed_words = [re.escape(word) for word in words.get(name, ())]
                choices = "|".join(allowed_words) or _NUMBER
                expression += f"(?P<{name}>{choices})"
        self._expression = re.compile(expression)

    def format(self, parameters: Mapping[str, int | str]) -> str:
        return self.pattern.format_map(parameters)

    def parse(self, name: str) -> dict[str, int | str] | None:
        """Returns the parameters in `name`, or None if the name does not match the pattern."""
        match = self._expression.fullmatch(name)
        if not match:
            return None
        parameters: dict[str, int | str] = {}
        for field, text in match.groupdict().items():
            parameters[field] = text if field in self.words else int(text)
        return parameters
