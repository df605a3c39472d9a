"""Results with known effects, made without training anything."""

import itertools

import numpy as np

from fsray.fewshot.dotted import experiment_from, flatten
from fsray.fewshot.results.cell import FewShotResult
from fsray.fewshot.results.record import FewShotHeading, FewShotRecord
from fsray.report.exhibits import evidence
from fsray.store.manifest import Manifest, Provenance, Report, Work
from fsray.study.claims import check_claims
from fsray.study.task import default_task

KEY = "d" * 64
REPORT = Report(
    key=KEY,
    kind="features",
    code={},
    settings={},
    parents={},
    inputs={},
    seconds=1,
    finished_at=2,
    work=Work(),
    provenance=Provenance(device="cpu", threads=1, sharing=1, libraries={}, commit="c"),
)

ORIGIN = REPORT.provenance.model_copy(update={"libraries": {"torch": "2.0"}, "commit": "c0ffee"})
MANIFEST = Manifest(**dict(REPORT, provenance=ORIGIN), format=1, attempt="a", checksums={})
AXES = {"norm": ["bn", "fn"], "target": ["eurosat", "isic"], "shots": [1, 5], "seed": [0, 1, 2, 3]}
FIVE_SEEDS = AXES | {"seed": range(5)}  # the fewest that allow a verdict


def stage(kind, *identity, seconds=1, flops=0, **fields):
    key = "/".join(map(str, [kind, *identity]))
    fields = {"parents": {"images": "images"}, "work": Work(flops=flops), **fields}
    return MANIFEST.model_copy(update={"key": key, "kind": kind, "seconds": seconds, **fields})


def plain_stages(axes):
    norm, seed = axes.get("norm", "bn"), axes["seed"]
    curves = {"train_loss": [2.0, 1.0 + 0.1 * seed, 0.5 + 0.05 * len(norm)]}
    facts = {"episodes_digest": f"{axes['target']} {axes['shots']} {seed}"}
    return [
        stage("pretrain", norm, seed, seconds=10, flops=100, curves=curves),
        stage("evaluate", *axes.values(), flops=10, facts=facts),
    ]


def make_cells(axes=AXES, mean=lambda cell: 60, stages=plain_stages, baseline=(), episodes=20):
    """`mean` gives a cell's expected accuracy or its status, or None for a hole in the grid."""
    random, cells = np.random.RandomState(0), []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        experiment, expected = experiment_from({"episodes": episodes} | point), mean(point)
        if isinstance(expected, str):
            error = "It broke." if expected == "failed" else ""
            cells.append(FewShotResult(point, flatten(experiment), str(values), expected, error))
        elif expected is not None:
            partner = stages(point | dict(baseline)) if baseline else ()
            accuracies = expected + random.randn(experiment.episodes)
            own = stages(point)
            cells.append(
                FewShotResult(
                    point,
                    flatten(experiment),
                    str(values),
                    "finished",
                    "",
                    own,
                    partner,
                    accuracies,
                )
            )
    return cells


def make_record(cells=None, claims=(), baseline=None, preset="demo", **heading):
    baseline = {"norm": "bn"} if baseline is None else baseline
    heading = {"question": "Does it help?", "protocol_note": "A note."} | heading
    cells = cells or make_cells(mean=fn_gains, baseline=baseline)
    return FewShotRecord(
        FewShotHeading(
            "study",
            preset,
            baseline=baseline,
            claims=check_claims(claims, default_task()),
            **heading,
        ),
        cells,
        summary={"cells": {"finished": sum(cell.status == "finished" for cell in cells)}},
    )


def verdict_line(row):
    return evidence.verdict_line(row, FewShotHeading())


def fn_gains(cell):
    """5 points on eurosat and none on isic, beside a seed effect that pairing takes out."""
    return 60 + 3 * cell["seed"] + 5 * (cell["norm"] == "fn" and cell["target"] == "eurosat")


def rich_stages(axes):
    """Other costs for each method, sparse validation, transduction and measured activations."""
    method, norm, seed = axes["method"], axes["norm"], axes["seed"]
    pretrain, evaluate = plain_stages(axes)
    curves = {"train_loss": [3, 2, 1.5, 1 + seed / 9], "val_epoch": [1, 4], "val_loss": [4, 2.5]}
    adapt = {
        "startup": stage(
            "adapt", norm, axes["target"], seed, seconds=90, flops=9000, curves=curves
        ).model_copy(update={"code": {"startup": 1}}),
        "maml": stage(
            "adapt", norm, axes["shots"], seed, seconds=40, flops=300, curves=curves, parents={}
        ),
    }
    facts = evaluate.facts | ({"transductive": True} if method == "maml" else {})

    def measure(domain, nonzero):
        shifts = {"conv1.bn": 0.5, "layer1.bn": -1.0 if norm == "bn" else 0.0}
        spread = np.linspace(-1, 1, 101) ** 3
        layers = [
            {"name": name, "input": list(shift + 3 * spread), "output": list(spread)}
            for name, shift in shifts.items()
        ]
        facts = {"images": 9, "nonzero_percent": nonzero + 10 * (norm == "fn"), "layers": layers}
        identity = norm, domain, seed, nonzero
        return stage("measure", *identity, seconds=99, settings={"domain": domain}, facts=facts)

    return [
        pretrain,
        *([adapt[method]] if method in adapt else []),
        evaluate.model_copy(update={"facts": facts}),
        measure("source", 40 + seed),
        measure("target", 20 + len(axes["target"])),
    ]


def rich_record(targets=("eurosat", "isic"), seeds=3, **options):
    """With all that a report can show, and no MAML at 20 shots."""
    axes = {"norm": ["bn", "fn"], "method": ["baseline", "startup", "maml"]}
    axes |= {"target": list(targets), "shots": [5, 20], "seed": range(seeds)}
    baseline = {"norm": "bn", "method": "baseline"}

    def mean(cell):
        if (cell["method"], cell["shots"]) == ("maml", 20):
            return None
        return fn_gains(cell) + cell["shots"] + {"startup": 8, "maml": -6}.get(cell["method"], 0)

    cells = make_cells(axes, mean, rich_stages, baseline, episodes=100)
    return make_record(cells, baseline=baseline, **options)
