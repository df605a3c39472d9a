"""Which stage goes next, and how far a run has come. It knows nothing of Ray."""

import heapq
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from fsray.engine.job import Notice, Observation
from fsray.engine.stage import Node
from fsray.host.secrets import redact
from fsray.printable import printable

_TRIAL_SECONDS = 1.0  # that short stages fill, since Tune spends some 20 ms on each trial
_PACES_KEPT = 8

PRUNED = "The search pruned it."
_CROWDED = Notice(
    "memory",
    "A stage ran out of memory beside other trials, and will be tried again alone on its device. "
    "Fewer --workers, or a larger --gpus-per-trial, would spare that.",
)


@dataclass(frozen=True)
class Progress:
    done: int
    running: dict[str, int]  # by kind of stage
    lone_share: float | None  # how far a stage has come, when no other is running
    waiting: int
    holders: list[str]  # for each stage that another command is computing, its process
    failed: int
    share: float  # of the expected time
    seconds_left: float | None


class Steering(Protocol):
    """What adds nodes to a schedule while it runs, and stops some."""

    def refill(self) -> None: ...

    def should_stop(self, key: str, observation: Observation) -> bool: ...


class Schedule:
    """Releases a node when its parents are done, those with the longest critical path first."""

    def __init__(self, pending: Mapping[str, Node]) -> None:
        self.nodes: dict[str, Node] = {}
        self.finished: set[str] = set()
        self.adopted: set[str] = set()  # among those: the ones that the store turned out to have
        self.resumed: set[str] = set()  # nodes that may start from a checkpoint
        self.held: dict[str, str] = {}  # nodes that another command is computing, and its process
        self.errors: dict[str, str] = {}  # a failure passes down to every node that waits on it
        # Among the failures: those that would come again, and those that steering stopped.
        self.diverged: set[str] = set()
        self.stopped: set[str] = set()
        self.notices: dict[tuple[str, str], str] = {}  # the first by kind of stage and topic
        self._running: dict[str, float] = {}  # when each began
        self._reached: dict[str, tuple[float, float]] = {}  # a share done, and the seconds it took
        self._first_reached: dict[str, tuple[float, float]] = {}
        self._reported: dict[str, tuple[float, float]] = {}  # when last, and the longest pause yet
        self._effort: dict[str, float] = {}
        self._critical_path: dict[str, float] = {}
        self._children: dict[str, list[str]] = defaultdict(list)
        self._waits_for: dict[str, set[str]] = {}
        self._ready: list[tuple[bool, float, str]] = []
        self._crowded: list[tuple[bool, float, str]] = []  # ran out of memory beside other trials
        self._single: set[str] = set()  # each needs a trial of its own
        # By family: the seconds for each unit of effort of the latest nodes, with their loading.
        self._paces: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_PACES_KEPT))
        self._is_emptied = False
        self._hurried: Set[str] = set()
        self.add(pending)

    def add(self, pending: Mapping[str, Node]) -> None:
        """Adds the nodes that it lacks. `pending` has parents first."""
        new = {key: node for key, node in pending.items() if key not in self.nodes}
        self.nodes |= new
        for key, node in new.items():
            parents = (parent.key for parent in node.parents.values())
            self._waits_for[key] = {p for p in parents if p in self.nodes} - self.finished
            for parent in self._waits_for[key]:
                self._children[parent].append(key)
        for key in reversed(new):
            self._effort[key] = new[key].effort
            after = (self._critical_path[child] for child in self._children[key])
            self._critical_path[key] = self._effort[key] + max(after, default=0)
        for key in new:
            for parent in self._waits_for[key] & self.errors.keys():
                self.fail(key, self.errors[parent])
            self._release_if_ready(key)

    @property
    def is_over(self) -> bool:
        return not (self._offered or self._running or self.held)

    @property
    def trials(self) -> int:
        """The number of nodes that run in workers."""
        return sum(not node.stage.runs_in_driver for node in self.nodes.values())

    @property
    def settled(self) -> int:
        return len(self.finished) + len(self.errors)

    @property
    def under_way(self) -> int:
        return len(self._running)

    def leaves_idle(self, workers: int) -> bool:
        """Whether a worker has nothing to do. False while stages wait for an empty device."""
        return not self._crowded and len(self._ready) + self.under_way < workers

    def drop_waiting(self, keep: Container[str]) -> None:
        """Forgets the nodes that have not begun, except `keep`, which must hold their parents."""
        begun = self.finished, self.errors, self._running, self.held
        dropped = {key for key in self.nodes if not any(key in e for e in (keep, *begun))}
        self.nodes = {key: node for key, node in self.nodes.items() if key not in dropped}
        self._ready = sorted(each for each in self._ready if each[2] not in dropped)
        self._crowded = sorted(each for each in self._crowded if each[2] not in dropped)
        for key in dropped:
            for parent in self._waits_for.pop(key):
                self._children[parent].remove(key)

    def hurry(self, keys: Set[str]) -> None:
        """Puts these nodes before the others, as soon as their parents are done."""
        self._hurried = keys
        self._ready = sorted(self._priority(key) for *_, key in self._ready)

    def is_due(self, key: str) -> bool:
        return key in self.nodes and key not in self.finished

    def is_unsettled(self, key: str) -> bool:
        """Whether it may yet finish. A node that has failed stays due."""
        return self.is_due(key) and key not in self.errors

    @property
    def driver_goes_next(self) -> bool:
        return bool(self._ready) and self.nodes[self._ready[0][2]].stage.runs_in_driver

    def take(self) -> Node | None:
        if not self._offered:
            return None
        *_, key = heapq.heappop(self._offered)
        self.begin(key)
        return self.nodes[key]

    def take_followers(self, first: Node, workers: int) -> list[Node]:
        """Takes more nodes for `first`'s trial, while they are short and all workers have work."""
        seconds, most = self._expected_seconds(first.key), len(self._offered) // workers
        taken: list[Node] = []
        while len(taken) < most:
            seconds += self._expected_seconds(key := self._offered[0][2])
            if not seconds <= _TRIAL_SECONDS:  # or NaN, of an unknown pace and no effort
                break
            heapq.heappop(self._offered)
            taken.append(self.nodes[key])
        return taken

    def give_back(self, keys: Iterable[str], singly: bool = False) -> None:
        """Queues nodes that were taken and not run. With `singly`, each gets its own trial."""
        for key in keys:
            self._running.pop(key, None)
            if singly:
                self._single.add(key)
            self._release_if_ready(key)

    def _expected_seconds(self, key: str) -> float:
        if key in self._single or self._is_emptied:
            return math.inf
        return max(self._paces[self.nodes[key].stage.family], default=math.inf) * self._effort[key]

    def begin(self, key: str, seconds_ago: float = 0) -> None:
        self.held.pop(key, None)
        self.advance(key, 0)
        self._running[key] -= seconds_ago

    def set_aside(self, key: str, holder: str) -> None:
        """Leave a node that was taken to another command, which makes room for the next."""
        del self._running[key]
        self.held[key] = holder

    def keep_for_an_empty_device(self, key: str) -> None:
        del self._running[key]
        heapq.heappush(self._crowded, self._priority(key))
        self.note(key, _CROWDED)

    @property
    def awaits_empty_devices(self) -> bool:
        return bool(self._crowded)

    @contextmanager
    def on_empty_devices(self) -> Iterator[None]:
        """Gives out only the nodes that were kept for that, and is over when they are."""
        self._is_emptied = True
        try:
            yield
        finally:
            self._is_emptied = False

    def note(self, key: str, notice: Notice) -> None:
        kind = self.nodes[key].stage.kind
        self.notices.setdefault((kind, notice.topic), f"In {kind}: {notice.text}")

    def put_back(self, key: str) -> None:
        del self.held[key]
        self._release_if_ready(key)

    def advance(self, key: str, share: float) -> None:
        """Records progress. A share of 0 restarts the clock, to leave out a worker's start-up.

        `UNKNOWN_SHARE` says only that it goes on.
        """
        now = time.monotonic()
        last, longest = self._reported[key] if share else (now, 0)
        self._reported[key] = now, max(longest, now - last)
        if not share:
            self._running[key] = now
            if self._first_reached.pop(key, None):
                self.resumed.add(key)
        if not math.isnan(share):
            self._reached[key] = share, now - self._running[key]
        if 0 < share < 1:
            first, then = self._first_reached.setdefault(key, self._reached[key])
            if share > first:  # the first share may hold a checkpoint's, and would flatter the pace
                took = self._reached[key][1]
                self._reached[key] = share, max(took, (took - then) * share / (share - first))
            elif key in self.resumed:
                self._reached[key] = share, 0  # it has no pace yet

    def silences(self) -> dict[str, tuple[float, float]]:
        """Each running node's seconds without progress, and its longest pause before that.

        Another thread may ask.
        """
        reports = {key: self._reported[key] for key in self._running.copy()}
        return {key: (time.monotonic() - last, longest) for key, (last, longest) in reports.items()}

    def finish(self, key: str, is_adopted: bool = False, seconds: float = math.inf) -> None:
        """Marks a node done and releases its children. A worker spent `seconds` on it."""
        self.advance(key, 1)
        self._reached[key] = 1, min(self._reached[key][1], seconds)
        if not is_adopted and self._effort[key]:
            self._paces[self.nodes[key].stage.family].append(seconds / self._effort[key])
        del self._running[key]
        self.finished.add(key)
        if is_adopted:
            self.adopted.add(key)
        for child in self._children[key]:
            self._waits_for[child].remove(key)
            self._release_if_ready(child)

    def fail(self, key: str, error: str) -> None:
        self._running.pop(key, None)
        self.errors.setdefault(key, printable(redact(error)))
        for child in self._children[key]:
            self.fail(child, error)

    def retry(self, key: str) -> None:
        """Runs a stopped node again, with all that failed because of it."""
        self.stopped.discard(key)
        self.errors.pop(key, None)
        self._release_if_ready(key)
        for child in self._children[key]:
            self.retry(child)

    def progress(self, workers: int) -> Progress:
        spent, left_of = self._seconds_spent_and_left()
        left = sum(left_of.values())
        pruned = {self.errors.get(key) for key in self.stopped}
        shares = [self._reached[key][0] for key in self._running]
        return Progress(
            done=len(self.finished),
            running=Counter(self.nodes[key].stage.kind for key in self._running),
            lone_share=shares[0] if len(shares) == 1 else None,
            waiting=len(self.nodes) - self.settled - self.under_way - len(self.held),
            holders=list(self.held.values()),
            failed=sum(error not in pruned for error in self.errors.values()),
            share=spent / (spent + left) if spent else 0,
            seconds_left=max(left / workers, self._longest_chain(left_of)) if spent else None,
        )

    def _longest_chain(self, seconds: Mapping[str, float]) -> float:
        """The seconds of the longest chain of nodes, which no number of workers shortens."""
        ends: dict[str, float] = {}
        for key, own in seconds.items():
            ends[key] = own + max((ends.get(each, 0) for each in self._waits_for[key]), default=0)
        return max(ends.values())

    def _seconds_spent_and_left(self) -> tuple[float, dict[str, float]]:
        """The seconds spent, and each node's left at its family's pace or the overall one."""
        seconds: dict[str, float] = defaultdict(float)
        done: dict[str, float] = defaultdict(float)
        left: dict[str, tuple[str, float]] = {}
        for key, node in self.nodes.items():
            if node.stage.runs_in_driver or key in self.errors or key in self.adopted:
                continue
            share, took = self._reached.get(key, (0, 0))
            group = node.stage.family
            left[key] = group, self._effort[key] * (1 - share)
            if share and took:
                done[group] += self._effort[key] * share
                seconds[group] += took
        spent = sum(seconds.values())
        if not spent:
            return 0, {}
        pace = {group: seconds[group] / done[group] for group in done}
        overall = spent / sum(done.values())
        return spent, {
            key: effort * pace.get(group, overall) for key, (group, effort) in left.items()
        }

    def _release_if_ready(self, key: str) -> None:
        if not self._waits_for[key]:
            heapq.heappush(self._ready, self._priority(key))

    def _priority(self, key: str) -> tuple[bool, float, str]:
        urgency = math.inf if key in self._hurried else self._critical_path[key]
        return not self.nodes[key].stage.runs_in_driver, -urgency, key

    @property
    def _offered(self) -> list[tuple[bool, float, str]]:
        return self._crowded if self._is_emptied and not self.driver_goes_next else self._ready
