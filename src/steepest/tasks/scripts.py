"""Running the user's `file.py` so that it imports what `python file.py` would, in a process that others share.

Each run of a folder's files is a package below this module, and an import of a neighbour is compiled as an import
from that package. So it holds inside functions and in pickled code, and the host's modules stay as they are.
The package's name holds the folder's path, by which a worker finds it.
"""

import ast
import contextlib
import dataclasses
import importlib.util
import inspect
import sys
import types
import urllib.parse
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import machinery
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium

from steepest.tasks.base import exit_named
from steepest.tasks.facts import digest

__path__: list[str] = []

_PREFIX, _KEPT_RUNS = f"{__name__}.", 16


@dataclasses.dataclass
class Run:
    """One execution of a folder's files."""

    folder: Path
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:8])
    files: dict[str, tuple[Path, str]] = dataclasses.field(default_factory=dict)  # With their hashes.
    paths: list[str] = dataclasses.field(default_factory=list)  # What they added to `sys.path`.
    specs: dict[str, Any] = dataclasses.field(default_factory=dict)  # What they registered with Gymnasium.
    host_path: list[str] | None = None  # Only while they run.
    gave_task: bool = False

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the files' code with their own registry and path, whatever other files have run since."""
        _runs.setdefault(self.token, self)
        _forget_aliases()
        gymnasium.registry.update(self.specs)
        others = [sys.path.pop() for _ in range(len(sys.path)) if sys.path[-1] in _appended][::-1]
        host, registry = list(sys.path), dict(gymnasium.registry)
        self.host_path = host
        try:
            with _overriding_allowed(), exit_named():
                return function(*arguments)
        finally:
            self.specs |= {name: spec for name, spec in gymnasium.registry.items() if registry.get(name) is not spec}
            self.paths = list(dict.fromkeys([entry for entry in sys.path if entry not in host] + self.paths))
            _appended.update(self.paths)  # Last, they hide nothing from the host, and workers inherit them.
            sys.path[:], self.host_path = host + list(dict.fromkeys(others + self.paths)), None
            _forget_aliases()


_runs: dict[str, Run] = {}
_appended: set[str] = set()
_aliases: set[str] = set()


def run_file(path: Path, for_task: bool) -> tuple[types.ModuleType, Run]:
    """Each task gets a fresh run, since the files may have read anything. A controller shares the latest."""
    run = next((run for run in reversed(_runs.values()) if run.folder == path.parent), None)
    if not run or (for_task and run.gave_task) or any(_hash(file) != was for file, was in run.files.values()):
        run = Run(path.parent)
        importlib.invalidate_caches()
        for token in list(_runs)[:-_KEPT_RUNS]:
            del _runs[token]
            for name in [name for name in sys.modules if name.startswith(_PREFIX + token)]:
                globals().pop(name.removeprefix(_PREFIX), sys.modules.pop(name))
    run.gave_task |= for_task
    package = _package(run.token, run.folder)
    module = run.call(importlib.import_module, f"{package}.{_quoted(path.name)}")
    for spec in run.specs.values():  # The host may hold another module of the same name.
        if isinstance(spec.entry_point, str) and not spec.entry_point.startswith(_PREFIX):
            home, colon, name = spec.entry_point.partition(":")
            spec.entry_point = qualified(package, home) + colon + name
    cloudpickle.register_pickle_by_value(module)  # A worker need not have the file, or run it.
    return module, run


def qualified(package: str, name: str) -> str:
    """The module that `name` means to the files of one package."""
    top, folder = name.partition(".")[0], _parse(package)[1]
    if not top or machinery.BuiltinImporter.find_spec(top) or machinery.FrozenImporter.find_spec(top):
        return name
    if not machinery.PathFinder.find_spec(top, [str(folder)]):
        return name
    found = machinery.PathFinder.find_spec(top, [str(folder), *sys.path])
    if found and not found.origin and getattr(sys.modules.get(top), "__file__", None):
        return name  # A folder with no __init__.py yields to any real package.
    if found and found.origin and _home(found) != folder:
        return name
    if found and _is_compiled(found):  # It can be loaded only once, and by its own name.
        sys.path += [str(folder)] * (str(folder) not in sys.path)
        return name
    return f"{package}.{name}"


class _Finder:
    """Finds the packages; and neighbours asked for by their bare names, as Gymnasium's entry points and pickles do."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> machinery.ModuleSpec | None:
        if not name.startswith(_PREFIX):
            private = _meant_by(name)
            return machinery.ModuleSpec(name, _Alias(name, private)) if private else None
        folder, inner = _parse(name)[1], name.removeprefix(_PREFIX).partition(".")[2]
        if not inner:
            package = machinery.ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [str(folder)] if folder.is_dir() else sys.path  # As on a cluster.
            return package
        if inner.endswith("%2Epy"):
            return importlib.util.spec_from_loader(name, _Loader(name, str(folder / urllib.parse.unquote(inner))))
        spec = machinery.PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        """Never from a .pyc, which misses an edit made within a second."""
        imports = _Imports(_package(*_parse(fullname)))
        imports.note(Path(self.path))
        tree = imports.visit(ast.parse(self.get_data(self.path), self.path))
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)


class _Alias(machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        _aliases.add(self.name)
        sys.modules[self.name] = importlib.import_module(self.path)


@dataclasses.dataclass
class _Imports(ast.NodeTransformer):
    package: str

    def note(self, file: Path) -> None:
        token, folder = _parse(self.package)
        if token in _runs and file.is_file() and file.is_relative_to(folder):
            _runs[token].files[file.relative_to(folder).as_posix()] = file, _hash(file)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        aliases, node.names = node.names, []
        for alias in aliases:
            private, top = self._redirect(alias.name), alias.name.partition(".")[0]
            node.names.append(alias if private == alias.name else ast.alias(private, alias.asname or top))
            if private != alias.name != top and not alias.asname:  # `import a.b` binds a.
                node.names.append(ast.alias(f"{self.package}.{top}", top))
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and not node.level:
            node.module = self._redirect(node.module, *(alias.name for alias in node.names))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if node.args and ast.unparse(node.func) in ("importlib.import_module", "import_module"):
            here = f"__import__({__name__!r}, fromlist=['qualified'])"
            ask = f"{here}.qualified({self.package!r}, {ast.unparse(node.args[0])})"
            node.args[0] = ast.parse(ask, mode="eval").body
        return node

    def _redirect(self, name: str, *members: str) -> str:
        """A neighbour belongs to the task from now on, even if only a rare branch imports it."""
        private, base = qualified(self.package, name), _parse(self.package)[1].joinpath(*name.split("."))
        for stem in (base, base / "__init__", *(base / member for member in members)) if private != name else ():
            self.note(stem.with_suffix(".py"))
        return private


def _meant_by(name: str) -> str | None:
    """The private module for a bare name, if the user's code is what asks and the name leads to its folders."""
    top, dot, rest = name.partition(".")
    if dot:
        return f"{sys.modules[top].__name__}.{rest}" if top in _aliases and top in sys.modules else None
    frame = inspect.currentframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_PREFIX):
        frame = frame.f_back
    if not frame:
        return None
    token, folder = _parse(frame.f_globals["__name__"])
    run = _runs.get(token) or Run(folder)
    own = [*(entry for entry in sys.path if entry not in (run.host_path or sys.path)), *run.paths, str(run.folder)]
    found = machinery.PathFinder.find_spec(name, [*run.paths, *sys.path, str(run.folder)])
    if not found or _home(found) not in [Path(entry).resolve() for entry in own] or _is_compiled(found):
        return None
    return f"{_package(token, _home(found))}.{name}"


def _home(spec: machinery.ModuleSpec) -> Path:
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent.resolve()


def _is_compiled(spec: machinery.ModuleSpec) -> bool:
    """Whether it is an extension module, or a package that holds one."""
    is_package = spec.origin and spec.submodule_search_locations
    inside = Path(str(spec.origin)).parent.rglob("*.*") if is_package else ()
    files = [str(spec.origin), *(file.name for file in inside if ".abi3" in file.name or ".cp" in file.name)]
    return any(file.endswith((".so", ".pyd")) for file in files)


def _package(token: str, folder: Path) -> str:
    return f"{_PREFIX}{token}@{_quoted(str(folder))}"


def _quoted(text: str) -> str:
    return urllib.parse.quote(text).replace(".", "%2E")


def _parse(name: str) -> tuple[str, Path]:
    token, _, folder = name.removeprefix(_PREFIX).partition(".")[0].partition("@")
    return token, Path(urllib.parse.unquote(folder))


def _hash(file: Path) -> str:
    return digest(file.read_bytes().replace(b"\r\n", b"\n")) if file.is_file() else ""


def _forget_aliases() -> None:
    while _aliases:
        sys.modules.pop(_aliases.pop(), None)


@contextlib.contextmanager
def _overriding_allowed() -> Iterator[None]:
    """Files that run again register their ids again. `catch_warnings` would undo the filters that they set."""
    warnings.filterwarnings("ignore", ".*Overriding environment")
    added = warnings.filters[0]
    try:
        yield
    finally:
        vars(warnings)["filters"][:] = [entry for entry in warnings.filters if entry is not added]


sys.meta_path.insert(0, _Finder)
