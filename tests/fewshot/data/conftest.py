import pytest
from typer.testing import CliRunner

from fsray.cli.app import app


@pytest.fixture
def fsray_data(tmp_path):
    def invoke(command, *arguments):
        places = ["--data", tmp_path / "data"] + (
            [] if command == "list" else ["--out", tmp_path / "out"]
        )
        return CliRunner().invoke(app, list(map(str, ["data", command, *arguments, *places])))

    return invoke
