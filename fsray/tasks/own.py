"""What the tasks of a function and of a command share: their settings' rules, and their stage."""

import math
import os
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar
from unittest import mock

import numpy as np
from pydantic import Field, InstanceOf, NonNegativeInt
from pydantic.fields import FieldInfo

from fsray.engine.job import Job
from fsray.engine.stage import Outcome, Stage
from fsray.errors import InputError
from fsray.host.allocation import allowed_cpus
from fsray.parts.reads import READS
from fsray.settings import Value, parse_as
from fsray.study.task import Task
from fsray.tasks.folder import Folder
from fsray.tasks.opened import noting_reads
from fsray.tasks.output import Curves
from fsray.tasks.site.sitecustomize import EDITED

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
STANDING: dict[str, Value] = {"seed": 0, "arm": "none"}
_FIELDS = {
    "seed": FieldInfo.from_annotation(NonNegativeInt),
    "arm": FieldInfo.from_annotation(str),
}
_NUMBER = re.compile(r"[-+]?(?!0\d)(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class OwnTask(Task):
    kinds = ("run",)

    def __init__(
        self, metric: str, declared: Mapping[str, Sequence[object]], timeout: float | None
    ) -> None:
        """`declared` has the values that the study's file gives each setting."""
        if not metric:
            raise InputError(
                f"Say which metric of the {self.name} the study is about, as with "
                "metric='accuracy' or metric='min:test_loss'."
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout is a number of seconds above 0, and not {timeout!r}.")
        super().__init__(metric)
        self.timeout = timeout
        self._examples = {key: list(map(_plain, each)) for key, each in declared.items()}

    @abstractmethod
    def field_of(self, key: str) -> FieldInfo | None:
        """None for a setting of no declared type. Refuses a name that is no setting."""

    def parse(self, key: str, value: object) -> Value:
        field = _FIELDS.get(key) or self.field_of(key)
        parsed = _like_declared(_plain(value), self._examples.get(key, ()), field is None)
        if field and isinstance(parsed, Value):
            parsed = parse_as(field, key, parsed)
        if not is_value(parsed):
            raise InputError(
                f"{key}={value!r}: a setting is a finite number, a text or a bool. Give the "
                f"{self.name} a name for it."
            )
        assert isinstance(parsed, Value)
        return parsed


def is_value(value: object) -> bool:
    return type(value) in (str, int, bool) or (isinstance(value, float) and math.isfinite(value))


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _like_declared(value: object, declared: Sequence[object], is_untyped: bool) -> object:
    """So that `--set lr=0.10` means the 0.1 of the study's file, and `--set name=7` a text."""
    kinds, meant = set(map(type, declared)), value
    if isinstance(value, str) and value not in declared and kinds != {str}:
        meant = {"true": True, "false": False}.get(value.lower(), value)
        if _NUMBER.fullmatch(value):
            meant = int(value) if value.lstrip("+-").isdecimal() else float(value)
    if not isinstance(meant, Value):
        return meant
    equal = [each for each in declared if isinstance(each, Value) and each == meant]
    if equal:
        return next((each for each in equal if type(each) is type(meant)), equal[0])
    if not is_untyped:
        return value
    with suppress(OverflowError):
        return float(meant) if kinds == {float} and type(meant) is int else meant
    return meant


class Run(Stage):
    """One run of the user's code, with the settings that it gets."""

    kind = "run"
    advice: ClassVar[str]  # on how to report a metric

    settings: tuple[tuple[str, Value], ...]
    folder: InstanceOf[Folder] = Field(repr=False)
    timeout: float | None = Field(allow_inf_nan=True)

    @abstractmethod
    def carry_out(self, job: Job, curves: Curves) -> bool:
        """Sets the job's seconds, and says whether the values are curves."""

    @property
    def code(self) -> dict[str, int]:
        return {"run": 1}

    @property
    def reads_user_files(self) -> bool:
        return True

    def run(self, job: Job) -> Outcome:
        job.threads = job.threads or allowed_cpus()
        curves = Curves(job)
        with (
            self.folder.entered() as root,
            mock.patch.dict(os.environ, dict.fromkeys(THREAD_VARIABLES, str(job.threads))),
            mock.patch.dict(os.environ, {EDITED: os.pathsep.join(self.folder.edited_modules())}),
            noting_reads(job.reads, self.folder.named, self.folder.modules, root),
        ):
            has_curves = self.carry_out(job, curves)
            facts = curves.facts(self.advice)
        facts[READS] = self.not_in_the_key(job.reads)
        return Outcome(facts=facts, curves=curves.values if has_curves else {})

    def not_in_the_key(self, reads: dict[str, str]) -> dict[str, str]:
        return reads


def hide_other_gpus(job: Job) -> None:
    """In a run's own process. Ray leaves every GPU visible to a trial that was given none."""
    if job.device_name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
