"""Which column of a table holds what, by the names that people give them."""

import re
from collections.abc import Sequence
from typing import Any

from fsray.errors import InputError

# The likelier name comes first. Case, spaces and punctuation do not count.
IMAGE = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename"),
    *(
        "imagefile",
        "imagefilename",
        "imageindex",
        "imageid",
        "imgid",
        "photo",
        "picture",
        "name",
        "id",
    ),
)
LABEL = (
    *("label", "labels", "class", "classname", "labelname", "classlabel", "finelabel", "category"),
    *("classid", "labelid", "categoryid", "target", "diagnosis", "dx", "findinglabels", "species"),
)
GROUP = (
    "group",
    "groupid",
    "patient",
    "patientid",
    "patientno",
    "patientnumber",
    "caseid",
    "subject",
    "subjectid",
    "lesionid",
)
PART = ("split", "set", "subset", "partition")


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def matching(header: Sequence[str], names: Sequence[str]) -> list[int]:
    headings = list(map(plain, header))
    return [index for name in names for index, heading in enumerate(headings) if heading == name]


def require_agreement(labels: Sequence[tuple[str, Sequence[Any]]], where: object) -> None:
    """Two label columns may name and number the same classes, but not give different ones."""
    (first, values), *others = labels
    for other, other_values in others:
        if (
            not len(set(zip(values, other_values, strict=True)))
            == len(set(values))
            == len(set(other_values))
        ):
            raise InputError(
                f"In {where}, both {first!r} and {other!r} could be the label. Rename one."
            )
