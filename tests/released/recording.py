"""What a release promises, read off the fsray that is imported.

To pin a release: PYTHONPATH=ITS_CHECKOUT python tests/released/recording.py tests/released/COMMIT
"""

import dataclasses
import inspect
import json
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import typer

import fsray
from fsray import presets
from fsray.cli.app import app

MINE = Path(__file__).with_name("mine.py")
STUDIES = Path(fsray.__file__).parents[1] / "studies"
MADE_IN = Path("/tmp/fsray-released")  # MLflow's database names the folder of its artifacts
VARIABLE = {"ways": "variable", "shots": "variable", "classifier": "adam", "target": "waves"}
# Cells besides those of the stored study, as settings to lay over its preset `methods`.
VARIANTS = [
    {"method": ["maml", "relationnet", "gnn"], "transductive": True},
    {"method": ["baseline", "adabn", "startup"], "classifier": "adam", "adam_head.steps": 5},
    {"method": "baseline", "source": "bands", **VARIABLE},
    {"method": ["baseline", "protonet", "relationnet", "fine_affine"], "source": "none"},
    {"method": ["matchingnet", "gnn"], "feature_wise": "ft", "ft.beta_2": 0.1, "gnn.vote": 1},
    {"method": "gnn", "feature_wise": "lft", "source": "waves+bands", "lft.lr": 0.1},
    {"method": ["maml", "gnn"], "episodic.start": ["scratch", "pretrained"], "norm": "fn"},
    {"method": ["fine_affine", "finetune"], "fine_affine.statistics": "support", "finetune.lr": 1},
    {"method": ["logistic", "startup"], "logistic.c": 2, "startup.lr": 0.1, "precision": "bf16"},
    {"method": ["baseline", "adabn"], "measure": ["activations", "domains"]},
    {"method": ["adabn", "finetune"], "target_size": 20, "target_aspect": "keep"},
    {"method": ["baseline", "gnn"], "validation": "holdout", "train.stream": True},
    {"method": "nearest", "nearest.heat": 2, "backbone": "shallow", "shallow.width": 2},
]


def write_data(data):
    """Netpbm files have no encoder whose output could change between releases."""
    sizes = {"stripes": (3, 12, 60), "waves": (12, 20, 37), "bands": (4, 10, 91)}
    for name, (classes, images, step) in sizes.items():
        for label in range(classes):
            (folder := data / name / f"period{label:02}").mkdir(parents=True)
            for number in range(images):
                pixels = bytes(
                    (i % (label + 2) * step + i * number + step) % 256 for i in range(64)
                )
                (folder / f"{number:02}.pgm").write_bytes(b"P5 8 8 255\n" + pixels)
    return data


def stored_study():
    return runpy.run_path(str(MINE), run_name="mine")["study"]


def planned_keys(study, preset, overrides, data, out):
    """Of the cells' last stages, which hold those before them, and of the searches."""
    places = inspect.getmodule(fsray.Study).Places.of(data, out, None)
    planner = study._planner(preset, overrides, places, lambda *_: None, False)
    cells = [task.key[:12] for c in planner.plan().cells for task in (c.task, *c.measures)]
    return cells + [each.key[:12] for each in planner.searches.objectives]


def own_keys(data, out):
    study = stored_study()
    plans = [(name, {}) for name in study.presets] + [("methods", each) for each in VARIANTS]
    return {f"{name} {more}": planned_keys(study, name, more, data, out) for name, more in plans}


def shipped_keys(name, preset, out, settings=()):
    """For one seed and shot count. Data that is missing has a stand-in key."""
    study = runpy.run_path(str(STUDIES / f"{name}.py"))["study"]
    narrowed = {"seed": 0} | ({} if name == "meta_dataset" else {"shots": 5})
    return planned_keys(study, preset, narrowed | dict(settings), out / "no data", out)


def parameters(function):
    return [
        [name, each.kind.name, "required" if each.default is each.empty else _plain(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    ]


def public_names():
    """Each with its parameters, if it has any."""
    owners = {"": (fsray, fsray.__all__), "register.": (fsray.register, fsray.register.__all__)}
    owners["presets."] = presets, [*filter(str.isupper, vars(presets)), "leave_one_out"]
    names = {}
    for prefix, (owner, members) in owners.items():
        for name in members:
            value = getattr(owner, name)
            is_class = dataclasses.is_dataclass(value)
            is_called = is_class or (callable(value) and not isinstance(value, type))
            names[prefix + name] = parameters(value) if is_called else []
            for member, each in vars(value).items() if is_class else ():
                if not member.startswith("_"):
                    names[f"{name}.{member}"] = parameters(each) if inspect.isfunction(each) else []
    return names


def flags():
    """By command, each flag and argument with its default."""
    found = {}

    def visit(name, command):
        found[name] = {flag: _plain(each.default) for each in command.params for flag in each.opts}
        for inner, each in getattr(command, "commands", {}).items():
            visit(f"{name} {inner}", each)

    def study_command(self, **_):
        visit("STUDY", typer.main.get_command(self))
        raise SystemExit

    visit("fsray", typer.main.get_command(app))
    call, typer.Typer.__call__ = typer.Typer.__call__, study_command
    try:
        fsray.Study("any", presets={"demo": {}}).main([])
    except SystemExit:
        return found
    finally:
        typer.Typer.__call__ = call


def outputs(study, preset, data, out):
    """The files, columns and keys that a run gives."""
    results = study.run(preset, data=data, out=out, progress=False)
    frames = ("cells", "episodes", "claims", "differences", "effects")
    files = (each for each in results.folder.rglob("*") if each.is_file())
    return results, {
        **{name: list(getattr(results, name)) for name in frames},
        "files": sorted(each.relative_to(results.folder).as_posix() for each in files),
        "summary": list(results.summary),
        "plan": list(study.plan(preset, data=data, out=out)),
        "load_runs": list(fsray.load_runs(study.name, preset, out=out)),
    }


def _plain(default):
    return default if isinstance(default, str | int | float | None) else str(default)


def record(folder):
    from fsray.parts.values import default_settings

    scratch = Path(tempfile.mkdtemp())
    pins = {"settings": default_settings(), "names": public_names(), "flags": flags()}
    # Its backbones' keys depend on which weights this machine has downloaded.
    names = sorted({path.stem for path in STUDIES.glob("*.py")} - {"pretrained_backbones"})
    pins["shipped"] = {
        f"{name} {preset}": shipped_keys(name, preset, scratch)
        for name in names
        for preset in ("demo", "small", "paper")
    }
    data, out, study = write_data(MADE_IN / "data"), MADE_IN / "out", stored_study()
    pins["keys"] = own_keys(data, scratch)
    pins["outputs"] = {name: outputs(study, name, data, out)[1] for name in study.presets}
    folder.mkdir(exist_ok=True)
    for name, content in pins.items():
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def without_pictures(entry):
        entry.uid = entry.gid = 0
        is_derived = entry.name.endswith((".png", ".pdf", ".html", "/cache"))
        return None if is_derived else entry

    with tarfile.open(folder / "out.tar.xz", "w:xz") as archive:
        archive.add(out, "out", filter=without_pictures)
    shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
