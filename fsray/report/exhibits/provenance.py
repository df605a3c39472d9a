"""What produced the results: data, hardware, code and settings."""

from collections import Counter
from collections.abc import Iterator

from fsray.report.table import Block
from fsray.results.cells import values_of
from fsray.results.record import StudyRecord


def provenance_blocks(record: StudyRecord) -> Iterator[Block]:
    inputs = [
        [
            name,
            stage.settings["content"],
            *(f"{stage.facts[n]:,}" if n in stage.facts else "" for n in ("images", "classes")),
        ]
        for name, stage in record.inputs
    ]
    yield Block("Data and weights", ["name", "digest", "images", "classes"], inputs, 2)

    origins = [stage.provenance for stage in record.stages]
    devices = Counter((made.device, made.threads, made.sharing) for made in origins)
    rows = [[*map(str, device), f"{count:,}"] for device, count in devices.items()]
    yield Block("Hardware", ["device", "threads", "trials sharing it", "stages"], rows, 1)

    code = Counter(
        (made.commit, ", ".join(map(" ".join, made.libraries.items()))) for made in origins
    )
    rows = [[*versions, f"{count:,}"] for versions, count in code.items()]
    yield Block("Code", ["commit", "libraries", "stages"], rows, 2)


def settings_block(record: StudyRecord) -> Block:
    """The axes first, then what varies with them, then the rest."""
    common = record.common_settings
    varying = dict.fromkeys(
        [*record.values, *(k for cell in record.cells for k in cell.settings if k not in common)]
    )
    rows = [[key, ", ".join(map(str, values_of(record.cells, key)))] for key in varying]
    rows += [[key, str(value)] for key, value in common.items()]
    return Block("", ["setting", "values"], rows, 2)
