"""Where a study's trials run. Ray is started or joined once, and only if there is work for it."""

import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Self

from fsray.engine.attempts import attempt
from fsray.engine.capacity import Capacity, cpus_and_gpus_of_this_node
from fsray.engine.cluster import dead_servers, import_in_workers, joined, ray_for
from fsray.engine.crashes import explain_loss, recording_a_crash
from fsray.engine.execute import Order, execute
from fsray.engine.interrupts import raise_if_asked
from fsray.engine.job import Notice, Observation, Observer
from fsray.engine.leases import LOOK_SECONDS, Leases
from fsray.engine.resources import DeviceKind, Request, Resources
from fsray.engine.schedule import Schedule, Steering
from fsray.engine.sentinel import ended_by_a_signal
from fsray.engine.stage import Node
from fsray.errors import InputError, StageError
from fsray.host.allocation import allowed_cpus
from fsray.store.store import Store

_RECOUNT_SECONDS = 2.0


class Runner:
    def __init__(
        self, request: Request, address: str | None, store: Store, say: Callable[[str], None]
    ) -> None:
        """Refuses a request that this machine cannot meet. A cluster is joined only when needed."""
        self._request, self._store, self._say = request, store, say
        self._address = address or implied_address()
        self._resources = None if self._address else request.here()
        self._id = uuid.uuid4().hex
        self._leases = Leases(store, self._id)
        self._ray: ExitStack | None = None
        self._slots, self._counted_at = 1, -_RECOUNT_SECONDS

    @property
    def kind_of_device(self) -> DeviceKind:
        return self._request.device(self._address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        ray, self._ray = self._ray, None
        if ray:
            ray.close()

    @property
    def device(self) -> str:
        gpus = self._chosen().gpus_per_trial
        return f"{gpus:g} GPU each" if gpus else "CPU"

    def workers(self) -> int:
        """How many trials may run at a time. On a cluster, this follows its nodes."""
        resources = self._resources
        if resources is None or not resources.on_cluster:
            return resources.workers if resources else 1
        if self._ray and time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:
            shape = resources.cpus_per_trial, resources.gpus_per_trial
            self._slots, self._counted_at = Capacity.now().slots(*shape)[1], time.monotonic()
        return min(max(self._slots, 1), resources.workers)

    def prepare(self, schedule: Schedule | None = None) -> None:
        """Refuses a cluster that cannot run the trials, before any image is decoded."""
        if schedule is None or schedule.trials:
            self._chosen()

    def warm_up(self, schedule: Schedule) -> None:
        """Starts this machine's CPU workers on their imports, while the driver opens MLflow."""
        resources = self._resources
        if not schedule.trials or not resources or resources.on_cluster or resources.gpus:
            return
        if self._ray is None:
            self._connect(ray_for(resources))
        modules = {type(each.stage).__module__ for each in schedule.nodes.values()}
        import_in_workers(["fsray.engine.trial", __name__, *sorted(modules)], resources)

    def run(
        self, schedule: Schedule, tick: Callable[[], None], steering: Steering | None = None
    ) -> None:
        if schedule.is_over:
            return
        resources = self._chosen()
        if self._ray is None:
            self._connect(ray_for(resources))
        if not steering:
            resources = replace(resources, workers=min(resources.workers, schedule.trials))
        raise_if_asked()
        # Ray reads its environment as it is imported.
        from fsray.engine.trial import Work
        from fsray.engine.tuner import run_trials

        look_due = 0.0

        def between_steps() -> None:
            nonlocal look_due
            tick()
            self._stop_if_ray_died()
            if schedule.held and time.monotonic() >= look_due:
                self._leases.release_what_is_free(schedule)
                look_due = time.monotonic() + LOOK_SECONDS

        def run_with(shape: Resources) -> None:
            def work_for(node: Node) -> Work:
                order = Order.of(node, self._id)
                return partial(_execute_in_worker, order, self._leases, shape, bool(steering))

            def workers() -> int:
                return min(self.workers(), shape.workers)

            explain = partial(explain_loss, self._store, self._id)
            run_trials(schedule, shape, work_for, between_steps, steering, workers, explain)

        run_with(resources)
        # A Tuner has one resource shape, so stages that ran out of memory need a second one.
        while schedule.awaits_empty_devices:
            with schedule.on_empty_devices():
                run_with(resources.on_empty_devices)
            if not schedule.is_over:
                run_with(resources)

    def _connect(self, connection: AbstractContextManager[None]) -> None:
        self._ray = ExitStack()
        self._ray.enter_context(ended_by_a_signal())
        self._ray.enter_context(connection)

    def _stop_if_ray_died(self) -> None:
        """Stops as Ctrl-C does. Ray would end this process a minute later, with no tables."""
        if dead := dead_servers():
            self._say(f"Ray's {' and '.join(dead)} died, as from a lack of memory. The run stops.")
            raise KeyboardInterrupt

    def _chosen(self) -> Resources:
        if self._resources is None:
            assert self._address
            self._connect(joined(self._address))
            self._resources = self._fit_to_cluster()
        return self._resources

    def _fit_to_cluster(self) -> Resources:
        """Chooses the trials' resources, and refuses a shape that Tune would wait for in vain."""
        has_said = False
        while True:
            capacity = Capacity.now()
            resources = self._request.on_cluster(capacity.has_gpus)
            now, most = capacity.slots(resources.cpus_per_trial, resources.gpus_per_trial)
            asked = (
                f"A trial needs {resources.cpus_per_trial} CPU and {resources.gpus_per_trial:g} GPU"
            )
            if not most and not capacity.awaits_machines:
                raise InputError(f"{asked}, and the cluster has {capacity}.")
            if not now and not has_said:
                self._say(f"{asked}. The cluster has {capacity}; waiting for it to add one.")
                has_said = True
            if most:
                return resources
            time.sleep(_RECOUNT_SECONDS)


def implied_address() -> str | None:
    """The cluster that this process belongs to. RAY_ADDRESS alone may be someone else's Ray."""
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    is_submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    return os.environ.get("FSRAY_ADDRESS") or ("auto" if is_connected or is_submitted else None)


def _execute_in_worker(
    order: Order,
    leases: Leases,
    resources: Resources,
    is_steered: bool,
    device: str,
    progress: Callable[[float], None],
    observe: Observer,
) -> bool:
    store, sharing = leases.store, resources.sharing
    cpus, gpus = _this_node() if resources.on_cluster else (allowed_cpus(), resources.gpus)
    if resources.on_cluster:
        sharing = min(sharing, cpus // resources.cpus_per_trial)

    def tell(news: Observation | Notice) -> None:
        if is_steered or isinstance(news, Notice):  # each costs a round trip to the driver
            observe(news)

    how = sharing, progress, tell, resources.alone, resources.readers(cpus, gpus)

    def work() -> None:
        try:
            with recording_a_crash(leases.command, order.key):
                execute(order, store, device, *how, resources.cpus_per_trial)
        except FileNotFoundError:
            if store.exists():
                raise
            raise StageError(
                f"A worker finds no store at {store}. On a cluster, --storage must be an s3:// "
                "address or a folder that every node has."
            ) from None

    return leases.take(order, partial(attempt, work, store, order.key, is_watched=False))


_this_node = cache(cpus_and_gpus_of_this_node)
