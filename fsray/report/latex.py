"""A table as booktabs LaTeX. It is pure ASCII, so that any engine and font encoding will do."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, repeat

from fsray.report.table import Block, Table

_MOST_LINES = 36  # a float cannot break across pages
_MOST_WAITING_FLOATS = 12
_MOST_LINES_WITH_NOTES = 52
_LONGEST_NOTE = 2000

_SYMBOLS = {
    **{char: "\\" + char for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after \\ they would start its argument
    **{char: f"${char}$" for char in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r'\texttt{"}',
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "\N{EN DASH}": "--",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_GREEK = "alpha beta gamma delta epsilon theta mu pi rho sigma tau phi omega"
_SYMBOLS |= {
    unicodedata.lookup(f"GREEK SMALL LETTER {name}"): f"$\\{name}$" for name in _GREEK.split()
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))

# \begin{document} makes \@nodocument a \relax, which tells an \input from a run on this file.
_OPENING = r"""% \input this, or compile it alone. It needs booktabs, and graphicx if wide.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\fsrayend{}\else
  \documentclass{article}\usepackage{booktabs,graphicx}
  \begin{document}\def\fsrayend{\end{document}}
\fi"""


def latex(table: Table, label: str = "") -> str:
    """The caption is the title alone. The first float has the label."""
    title = escape(table.title.removesuffix(".") + ".")
    first = rf"\caption{{{title}}}" + (rf"\label{{{label}}}" if label else "")
    captions = chain([first], repeat(rf"\caption{{{title} Continued.}}"))
    bodies = [
        [
            r"\centering\small\providecommand{\resizebox}[3]{#3}",
            rf"{caption}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *_tabular(parts),
            "}",
        ]
        for parts, caption in zip(_floats(table.blocks), captions, strict=False)
    ]
    texts = filter(None, [table.question, *table.notes])
    notes = [escape(textwrap.shorten(text, _LONGEST_NOTE)) + r"\par" for text in texts]
    note_lines = sum(len(note) // 130 + 1 for note in notes)
    if not bodies or len(bodies[-1]) + note_lines > _MOST_LINES_WITH_NOTES:
        bodies.append([])  # the notes would push the last float off its page
    bodies[-1] += [r"\par\smallskip\raggedright\scriptsize", *notes]

    lines = [_OPENING]
    for number, body in enumerate(bodies, 1):
        lines += [r"\begin{table}[htbp]", *body, r"\end{table}"]
        lines.append(r"\clearpage" if number % _MOST_WAITING_FLOATS == 0 else "")
    return "\n".join([*lines, r"\fsrayend", ""])


def escape(text: str) -> str:
    """A character that LaTeX has no glyph for is named by its code point."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    pieces = re.split("-(?=-)", text)  # two hyphens would become a dash
    return "-{}".join("".join(map(_character, piece)) for piece in pieces)


def _character(char: str) -> str:
    if char in _SYMBOLS or (char.isascii() and char.isprintable()):
        return _SYMBOLS.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"


def _floats(blocks: Sequence[Block]) -> Iterator[list[tuple[Block, range]]]:
    """Blocks under one header share a float while they fit on a page."""
    parts: list[tuple[Block, range]] = []
    for block in blocks:
        for start in range(0, len(block.rows), _MOST_LINES):
            rows = range(len(block.rows))[start : start + _MOST_LINES]
            height = sum(len(each) + 2 for _, each in parts) + len(rows)
            if parts and (height > _MOST_LINES or parts[0][0].header != block.header):
                yield parts
                parts = []
            parts.append((block, rows))
    if parts:
        yield parts


def _tabular(parts: Sequence[tuple[Block, range]]) -> Iterator[str]:
    header, labels = parts[0][0].header, parts[0][0].label_columns
    yield rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(header) - labels)}}}"
    yield r"\toprule"
    yield " & ".join(map(escape, header)) + r" \\"
    for block, rows in parts:
        yield r"\midrule"
        if block.title:
            yield rf"\multicolumn{{{len(header)}}}{{c}}{{\textsc{{{escape(block.title)}}}}} \\"
            yield r"\midrule"
        for row in rows:
            entries = (
                rf"\textbf{{\boldmath {escape(entry)}}}"
                if (row, i) in block.bold
                else escape(entry)
                for i, entry in enumerate(block.rows[row])
            )
            yield " & ".join(entries) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}%"
