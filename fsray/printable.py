"""Users' text in a form that a terminal shows, and does not obey."""

import re

# Control characters but tab and line feed, those that break or reorder a line, and the stand-ins
# for the bytes of a file name that is not UTF-8.
_ACTING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """An escape character becomes the four characters `\\x1b`, as Python spells it."""
    return _ACTING.sub(lambda match: ascii(match[0])[1:-1], text)


def on_one_line(text: str) -> str:
    """For a table's cell, where a line break would pass for another row."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
