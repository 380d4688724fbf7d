"""The top-level names of a spec file, with its imports followed."""

from __future__ import annotations

import keyword
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from lossc.errors import suggest
from lossc.grammar import syntax as s
from lossc.grammar.parser import parse
from lossc.runtime.sources import LIBRARY, library_names

MAX_IMPORT_DEPTH = 16


@dataclass(eq=False)
class Module:
    names: dict[str, Entry] = field(default_factory=dict)
    own: list[Entry] = field(default_factory=list)
    examples: list[s.Example] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Entry:
    item: s.Block | s.Helper
    module: Module


class Importer:
    """Follows imports. `read` gives the text for a key of `Spec.imports`."""

    def __init__(self, read: Callable[[str], str]) -> None:
        self.read = read
        self.texts: dict[str, str] = {}
        self._modules: dict[str, Module] = {}
        self._chain: list[str] = []

    def load(self, text: str, file: str) -> Module:
        self._directory = os.path.dirname(file)
        return self._module(text, file, os.path.basename(file))

    def _module(self, text: str, file: str, key: str) -> Module:
        module = Module()
        self._chain.append(key)
        for item in parse(text, file):
            if isinstance(item, s.Example):
                module.examples.append(item)
            elif isinstance(item, s.Import):
                self._import(module, item, key)
            else:
                module.own.append(Entry(item, module))
                _declare(module, item.name, module.own[-1])
        self._chain.pop()
        return module

    def _import(self, module: Module, line: s.Import, importer: str) -> None:
        if line.is_path:
            key = os.path.normpath(os.path.join(os.path.dirname(importer), line.origin))
            file = os.path.join(self._directory, key)
        elif line.origin in library_names():
            key, file = LIBRARY + line.origin, f"{line.origin}.loss"
        else:
            hint = suggest(line.origin, library_names(), 'put a path in quotes: from "mine.loss"')
            raise line.at.error(f"the library has no '{line.origin}'", hint)
        if key in self._chain:
            cycle = " -> ".join([*self._chain[self._chain.index(key) :], key])
            raise line.at.error(f"imports form a cycle: {cycle}", "move what they share to a file")
        if len(self._chain) > MAX_IMPORT_DEPTH:
            raise line.at.error(f"imports nest more than {MAX_IMPORT_DEPTH} deep", "merge files")
        if key not in self._modules:
            try:
                self.texts[key] = self.read(key)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", error)
                raise line.at.error(
                    f"cannot read '{line.origin}': {cause}", "a path starts at this file's folder"
                ) from None
            self._modules[key] = self._module(self.texts[key], file, key)
        offered = self._modules[key].names
        for there, here in line.names:
            if there.name not in offered:
                hint = suggest(there.name, offered, f"it has: {', '.join(offered)}")
                raise there.at.error(f"'{line.origin}' has no '{there.name}'", hint)
            _declare(module, here, offered[there.name])


def _declare(module: Module, name: s.Name, entry: Entry) -> None:
    check_name(name)
    if name.name in module.names:
        raise name.at.error(f"'{name.name}' is defined twice", "rename one, or import it with 'as'")
    is_dunder = name.name.startswith("__") and name.name.endswith("__")
    if keyword.iskeyword(name.name) or is_dunder:
        raise name.at.error(f"Python reserves the name '{name.name}'", "choose another name")
    module.names[name.name] = entry


def check_name(name: s.Name) -> None:
    """Refuses what cannot be the name of anything in a spec."""
    if name.name in ("per", "where", "if", "else", "for", "in", "and", "or", "not", "return"):
        raise name.at.error(f"'{name.name}' is a reserved word", "choose another name")
    if not name.name.isidentifier():
        raise name.at.error(f"'{name.name}' is not a name", "use letters, digits and underscores")
