"""All that a new task takes: its settings, a stage, and the stage of a cell."""

import random
from dataclasses import dataclass

from fsray.engine.stage import Node, Outcome, Stage
from fsray.running.study import Study
from fsray.study.plan import TaskPlanner
from fsray.study.task import Task

DEFAULTS = {"p": 0.0, "lr": 0.5, "seed": 0, "arm": "none"}


class Run(Stage):
    kind = "run"
    p: float
    lr: float
    seed: int

    def run(self, job):
        if self.p > 1:
            raise ValueError("p is a probability")
        noise = random.Random(f"{self.p} {self.seed}").gauss(0, 0.01)
        loss = 1e-12 * (3 - self.p + (self.lr - 0.3) ** 2 + noise)
        metrics = {"loss": loss, "error": 1 - self.p, "acc@1": 4e9 + 100 * self.p, "p": 7.0}
        job.seconds = 1 + self.p + self.seed / 100
        return Outcome(facts={"metrics": metrics}, curves={"loss": [3 * loss, 2 * loss, loss]})


class Toy(Task, TaskPlanner):
    name = "toy"

    def defaults(self):
        return dict(DEFAULTS)

    def parse(self, key, value):
        return type(DEFAULTS[key])(value)

    def planner(self, places, report, download):
        return self

    def node(self, settings, is_trial=False):
        return Node(Run(**{key: settings[key] for key in Run.model_fields}))


@dataclass(frozen=True)
class ToyStudy(Study):
    @property
    def _task(self):
        return Toy(self.metric)
