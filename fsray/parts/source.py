"""A digest of a user's function or class, and of all their own code and values that it reaches.

Comments, docstrings, layout and unrelated code in the same file are left out. Installed libraries
enter by name alone, as torch does for fsray's own stages.
"""

import ast
import copyreg
import dis
import hashlib
import inspect
import linecache
import logging
import random
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from importlib.util import find_spec
from itertools import takewhile
from operator import methodcaller
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from fsray.errors import InputError
from fsray.parts.origins import is_installed

# Of fsray's public classes. Moving one must not change the digest of a part that uses it.
_FIRST_HOMES = {InputError.__module__: "fsray.config.errors"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_METHODS = (FunctionType, staticmethod, classmethod)
_WRAPPED = ("__func__", "fget", "fset", "func")
_DOTS = ("LOAD_ATTR", "LOAD_METHOD")
_HIDING_ATTRIBUTES = ("import_module", "__subclasses__")
_HIDING = ("eval", "exec", "globals", "__import__", *_HIDING_ATTRIBUTES)
_GLOBAL_GENERATORS = [vars(module)["shuffle"].__self__ for module in (random, np.random)]


class Source:
    """`modules` are those of the user's that a worker would have to import."""

    def __init__(self, root: Any) -> None:
        self.modules: set[ModuleType] = set()
        # A part may itself come from an installed package.
        self._package = root.__module__.partition(".")[0] if _has_source(root) else None
        self._seen: dict[int, tuple[int, object]] = {}  # holding them keeps their ids apart
        self.digest = hashlib.sha256(repr(self._describe(root)).encode()).hexdigest()

    def _describe(self, value: Any) -> object:
        if type(value) in _PLAIN:
            return value
        if type(value) in (tuple, list):
            return type(value).__name__, list(map(self._describe, value))
        if type(value) in (set, frozenset):
            return "set", sorted(map(self._describe_apart, value))
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value)

    def _describe_apart(self, value: object) -> str:
        """Leaving no trace, for what comes in no fixed order."""
        seen, text = self._seen.copy(), repr(self._describe(value))
        self._seen = seen
        return text

    def _module(self, module: ModuleType) -> object:
        """All of it, since it is passed around and any of its members may be used."""
        if not self._is_own(module.__name__):
            return module.__name__
        self._note(module.__name__)
        return self._describe([e for e in sorted(vars(module).items()) if e[0][:2] != "__"])

    def _function(self, function: FunctionType) -> object:
        code, home = function.__code__, function.__globals__.get("__name__", "__main__")
        closure = [each for cell in function.__closure__ or () for each in _contents(cell)]
        if not self._is_own(home):  # perhaps a library's wrapper around the user's function
            return home, code.co_qualname, self._describe(closure)
        self._note(home)
        reached = [each for part in _nested(code) for each in self._globals_of(part, function)]
        held = [closure, function.__defaults__, function.__kwdefaults__, vars(function)]
        return _text(code) or _bytecode(code), self._describe([reached, held])

    def _globals_of(self, code: CodeType, function: FunctionType) -> Iterator[object]:
        """Of the user's own modules, only the members that are named."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME" and self._is_own(step.argval or "__main__"):
                raise InputError(
                    f"{function.__qualname__} imports {step.argval or 'a module'} as it runs, so "
                    "its code would not reach the workers. Import it at the top of the file."
                )
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            if step.argval in (
                _HIDING if is_global else _HIDING_ATTRIBUTES * (step.opname in _DOTS)
            ):
                raise InputError(
                    f"{function.__qualname__} uses {step.argval}, which hides what code it runs. "
                    "Choose from a dictionary instead."
                )
            if is_global:
                value = function.__globals__.get(step.argval)
                for dot in takewhile(lambda each: each.opname in _DOTS, steps[at + 1 :]):
                    if not (isinstance(value, ModuleType) and self._is_own(value.__name__)):
                        break
                    self._note(value.__name__)
                    value = getattr(value, dot.argval, None)
                yield value

    def _class(self, cls: type) -> object:
        if not self._is_own(cls.__module__):
            return _FIRST_HOMES.get(cls.__module__, cls.__module__), cls.__qualname__
        self._note(cls.__module__)
        members = [
            (name, each)
            for name, each in sorted(vars(cls).items())
            if isinstance(each, _METHODS) or not name.startswith(("__", "_abc_"))
        ]
        fields = vars(cls).get("__pydantic_fields__", {})
        defaults = [(name, each.default, each.default_factory) for name, each in fields.items()]
        return cls.__name__, self._describe([cls.__bases__, members, defaults])

    def _instance(self, value: Any) -> object:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return str(value.dtype), list(value.shape), hashlib.sha256(content).hexdigest()
        if isinstance(value, logging.Logger):  # whose name depends on how its file was started
            return "logger"
        if type(value) in (dict, MappingProxyType):
            return "dict", self._describe(list(value.items()))
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            return self._describe([getattr(value, name, None) for name in _WRAPPED])
        if any(getattr(value, "__self__", None) is each for each in _GLOBAL_GENERATORS):
            raise InputError(
                f"{value.__name__} is imported by itself, so a worker could not seed it. Import "
                f"its module, and write random.{value.__name__} or np.random.{value.__name__}."
            )
        # How pickle would rebuild it.
        recipe = copyreg.dispatch_table.get(type(value), methodcaller("__reduce_ex__", 4))(value)
        if not isinstance(recipe, str):
            return self._describe([list(e) if isinstance(e, Iterator) else e for e in recipe])
        if self._is_own(getattr(value, "__module__", None) or "builtins"):
            raise InputError(f"{recipe} cannot be sent to the workers. Remove its decorator.")
        return recipe

    def _note(self, name: str) -> None:
        if name in sys.modules and name != "__main__":
            self.modules.add(sys.modules[name])

    def _is_own(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in ("__main__", self._package):
            return True
        module = sys.modules.get(package)
        spec = getattr(module, "__spec__", None) if module else find_spec(package)
        if spec is None:  # a study's file, which was run and not imported
            return not module or not is_installed(getattr(module, "__file__", None))
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
        return not all(map(is_installed, places))


def _has_source(root: Any) -> bool:
    """False for a class of torch's, say, that is registered as it is."""
    return root.__module__.partition(".")[0] not in ("torch", "torchvision", "timm", "functools")


def _contents(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def _text(code: CodeType) -> str | None:
    """None unless the file still compiles to this very code, which is what will run."""
    compiled, texts = _parsed("".join(linecache.getlines(code.co_filename)))
    return texts.get((code.co_name, code.co_firstlineno)) if code in compiled else None


@lru_cache(maxsize=32)
def _parsed(text: str) -> tuple[set[CodeType], dict[tuple[str, int], str]]:
    """A file's code objects, and its functions' texts by their names and first lines."""
    try:
        tree = ast.parse(text)
        compiled = set(_nested(compile(tree, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return set(), {}
    definitions = [node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)]
    for node in definitions:
        if ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    texts = {}
    for node in definitions:  # outer ones first, while those within have their decorators
        first_line = min(each.lineno for each in (node, *node.decorator_list))
        node.decorator_list = []
        texts[node.name, first_line] = ast.unparse(node)
    return compiled, texts


def _bytecode(code: CodeType) -> object:
    """For a lambda, or a file that has changed since it was imported."""
    return [
        (
            each.co_code,
            each.co_names,
            each.co_varnames,
            each.co_exceptiontable,
            [
                sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
                for constant in each.co_consts
                if not inspect.iscode(constant)
            ],
        )
        for each in _nested(code)
    ]
