"""All that a step keeps in its attributes, for its optimiser and for its checkpoints.

A checkpoint holds tensors and plain values alone, so that reading one from a shared store runs no
code. Resuming makes the step afresh, and puts those back into it.
"""

import io
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsray.errors import StageError
from fsray.parts.origins import is_installed

_PLAIN = (type(None), bool, int, float, str, bytes)
_SEQUENCES = {each.__name__: each for each in (list, tuple, deque, set)}
_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator)
_OF_ANY_MODULE = vars(nn.Module()).keys() - {"training"}

Saved = tuple[str, Any]  # how a value was saved, and its content
_UNSAVED: Saved = "as made", None


class OwnState:
    def __init__(
        self, step: object, trained: nn.Module, device: torch.device, **more: object
    ) -> None:
        """Moves the step's modules to the device. The trainer saves `trained`, and this `more`."""
        self._step, self._trained, self._device, self.more = step, trained, device, more
        for each in self._reached():
            if isinstance(each, nn.Module):
                each.to(device)
            elif isinstance(each, nn.Parameter):
                each.data = each.data.to(device)
        # These may share their memory with others, so they are filled again and never replaced.
        self._first_tensors = [each for each in self._reached() if isinstance(each, Tensor)]
        self._numbers = {id(each): number for number, each in enumerate(self._first_tensors)}

    def learned(self) -> list[Tensor]:
        found = (
            parameter
            for each in self._reached()
            for parameter in (each.parameters() if isinstance(each, nn.Module) else [each])
            if isinstance(parameter, nn.Parameter) and parameter.requires_grad
        )
        foreign = self._foreign()
        return [each for each in dict.fromkeys(found) if id(each) not in foreign]

    def pack(self) -> Tensor:
        seen = self._foreign()
        saved = [self._save(each, seen) for each in (self._attributes(), self.more)]
        saved.append(("learned", [each.requires_grad for each in self._trained.parameters()]))
        torch.save(saved, content := io.BytesIO())
        return torch.frombuffer(content.getbuffer(), dtype=torch.uint8)

    def unpack(self, packed: Tensor) -> None:
        content = io.BytesIO(packed.numpy().tobytes())
        attributes, more, (_, learned) = torch.load(content, map_location="cpu", weights_only=True)
        vars(self._step).update(self._load(self._attributes(), attributes, "self"))
        self._load(self.more, more, "fsray")
        for parameter, is_learned in zip(self._trained.parameters(), learned, strict=True):
            parameter.requires_grad_(is_learned)

    def _attributes(self) -> dict[str, object]:
        return dict(vars(self._step))

    def _foreign(self) -> set[int]:
        """The ids of what is not the step's to save."""
        trained = self._trained
        return set(
            map(id, (self._step, *trained.modules(), *trained.parameters(), *trained.buffers()))
        )

    def _reached(self) -> Iterator[object]:
        seen, waiting = self._foreign(), deque(self._attributes().values())
        while waiting:
            if id(each := waiting.popleft()) not in seen:
                seen.add(id(each))
                yield each
                waiting.extend(_members(each).values())

    def _save(self, value: Any, seen: set[int]) -> Saved:
        """`seen` holds what has its place elsewhere, so that no module is saved twice."""
        if type(value) in _PLAIN:
            return "plain", value
        if id(value) in seen:
            return _UNSAVED
        if isinstance(value, Tensor):
            is_learned = isinstance(value, nn.Parameter) or (value.is_leaf and value.requires_grad)
            if is_learned or id(value) in self._numbers:
                number = self._numbers.get(id(value))
                return "in place", (value.detach(), number, value.requires_grad)
            return "tensor", (value.detach(), value.device.type)
        if isinstance(value, np.ndarray | np.generic):
            return "array", (
                np.asarray(value).tolist(),
                value.dtype.str,
                isinstance(value, np.generic),
            )
        if isinstance(value, _GENERATORS):
            return "generator", self._save(_generator_state(value), set())
        if hasattr(value, "state_dict") or _has_attributes(value):
            seen.add(id(value))
        members = {name: self._save(each, seen) for name, each in _members(value).items()}
        if isinstance(value, Mapping):
            return "mapping", members
        if type(value).__name__ in _SEQUENCES:
            return "sequence", (type(value).__name__, members, getattr(value, "maxlen", None))
        has_state = hasattr(value, "state_dict") and not isinstance(value, nn.Module)
        state = self._save(value.state_dict(), set()) if has_state else None
        return ("object", (state, members)) if members or state is not None else _UNSAVED

    def _load(self, current: Any, saved: Saved, name: str) -> Any:
        """The value as it was saved. What others may hold too is changed in place."""
        how, content = saved
        if how == "plain":
            return content
        if how == "tensor":
            return content[0] if content[1] == "cpu" else content[0].to(self._device)
        if how == "array":
            array = np.array(content[0], dtype=content[1])
            return array[()] if content[2] else array
        if how == "mapping":
            mapping = current if isinstance(current, dict) else {}
            loaded = self._load_all(current, content, name)
            for gone in _members(mapping).keys() - loaded.keys():
                del mapping[gone]
            mapping.update(loaded)
            return mapping
        if how == "sequence":
            values = self._load_all(current, content[1], name).values()
            if isinstance(current, list):
                current[:] = values
                return current
            return deque(values, content[2]) if content[2] else _SEQUENCES[content[0]](values)
        if how == "in place" and content[1] is not None:
            current = self._first_tensors[content[1]]
        if current is None:
            raise StageError(
                f"{name} is made while it trains, so a checkpoint has nowhere to put it back. "
                "Make it in setup() or __init__()."
            )
        if how == "in place":
            if not torch.equal(current.cpu(), content[0]):  # an expanded one cannot be written to
                current.data.copy_(content[0])
            if current.is_leaf:
                current.requires_grad_(content[2])
        elif how == "generator":
            _set_generator_state(current, self._load(None, content, name))
        elif how == "object":
            if content[0] is not None:
                current.load_state_dict(self._load(current.state_dict(), content[0], name))
            for member, value in self._load_all(current, content[1], name).items():
                if getattr(current, member, _UNSAVED) is not value:
                    setattr(current, member, value)
        return current

    def _load_all(self, current: Any, members: dict[Any, Saved], name: str) -> dict[Any, Any]:
        before = _members(current)
        return {
            member: self._load(before.get(member), each, f"{name}.{member}")
            for member, each in members.items()
        }


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return {key: each for key, each in value.items() if type(key) in (*_PLAIN, tuple)}
    if type(value).__name__ in _SEQUENCES:
        return dict(enumerate(value))
    if isinstance(value, nn.Module):  # with what its state_dict leaves out, such as a count
        plain = {name: each for name, each in vars(value).items() if name not in _OF_ANY_MODULE}
        return plain | value._parameters | value._buffers | value._modules
    return dict(vars(value)) if _has_attributes(value) else {}


def _has_attributes(value: Any) -> bool:
    """Whether it is an object of a user's own class."""
    home = type(value).__module__
    # Code that was sent to a worker has no module there, or the worker's own __main__.
    module = None if home == "__main__" else sys.modules.get(home)
    is_own = not module or not is_installed(getattr(module, "__file__", None))
    return is_own and hasattr(value, "__dict__")


def _generator_state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
