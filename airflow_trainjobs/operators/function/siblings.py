"""The modules beside a DAG that a function imports, which no image has and so must travel with it."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.operators.function.syntax import Import

_INSTALLED = {"site-packages", "dist-packages"}


def is_airflows(module: object) -> bool:
    return str(module).partition(".")[0] in ("airflow", "airflow_trainjobs")


def imported_modules(node: Import, package: str | None) -> list[str]:
    """With the names after `from ... import`, which may be modules too."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    try:
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        return []
    return [module, *(f"{module}.{alias.name}" for alias in node.names if alias.name != "*")]


class Siblings:
    """`places` are the DAG's folder and Airflow's plugins folder. `code` holds the task's own code folders."""

    def __init__(self, places: Sequence[Path], code: Sequence[Path]) -> None:
        self._places = [place.resolve() for place in places]
        self._code = code
        self.files: dict[str, bytes] = {}

    def _root(self, module: str) -> Path | None:
        """The entry of `sys.path` that a sibling is imported from."""
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names or top == "trainjob" or is_airflows(top):
            return None
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return None
        if spec is None:
            return None
        for path in spec.submodule_search_locations or [spec.origin or ""]:
            root = Path(path).parent
            real = root.resolve()
            is_near = any(real.is_relative_to(place) or place.is_relative_to(real) for place in self._places)
            if path and is_near and not _INSTALLED & set(root.parts):
                return root
        return None

    def has(self, module: str) -> bool:
        return self._root(module) is not None

    def is_in_code(self, module: str) -> bool:
        if not all(folder.is_dir() for folder in self._code):  # a git repository, which may well have it
            return True
        folders = [str(place) for folder in self._code for place in (folder, folder / "src")]
        return importlib.machinery.PathFinder.find_spec(module.partition(".")[0], folders) is not None

    def add(self, module: str) -> None:
        """The module, its packages, and the siblings that those import. It adds all of them or none."""
        files = dict(self.files)
        self._add(module, files)
        self.files = files

    def _add(self, module: str, files: dict[str, bytes]) -> None:
        if (root := self._root(module)) is None:
            return
        parts = module.split(".")
        for count in range(1, len(parts) + 1):
            stem = "/".join(parts[:count])
            for name, package in ((f"{stem}/__init__.py", parts[:count]), (f"{stem}.py", parts[: count - 1])):
                if name in files:
                    break
                if (source := _read(root, name)) is not None:
                    files[name] = source
                    self._follow(name, source, ".".join(package), lambda found: self._add(found, files))
                    break

    def _follow(self, name: str, source: bytes, package: str, add: Callable[[str], None]) -> None:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError) as error:
            raise BadConfig(f"{name}, which the function imports, is not valid Python: {error}. Correct it.") from None
        for statement in tree.body:
            if isinstance(statement, Import) and any(map(is_airflows, imported_modules(statement, package))):
                raise BadConfig(
                    f"The function needs {name}, which imports Airflow on line {statement.lineno}, and a job has no "
                    "Airflow. Move what the function needs to a module that imports none, or move that import into "
                    "the functions that use it."
                )
        for node in _imports_that_run(tree):
            for module in imported_modules(node, package):
                try:
                    add(module)
                except BadConfig:
                    if node in tree.body:
                        raise

    def not_in_code(self) -> dict[str, bytes]:
        """The files to add to the task's code, which they must not replace."""
        missing = {}
        for name, source in self.files.items():
            own = _read(self._code[0], name) if self._code else None
            if own is None:
                missing[name] = source
            elif own != source:
                raise BadConfig(
                    f"The function needs {name} from beside the DAG, and code= holds another file of that name. "
                    "Rename one of them, or import it inside the function to get the one in code=."
                )
        return missing


def _imports_that_run(node: ast.AST) -> Iterator[Import]:
    if isinstance(node, Import):
        yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = node.orelse
    for child in children:
        yield from _imports_that_run(child)


def _read(root: Path, name: str) -> bytes | None:
    if root.is_file():  # a zipped DAG
        import zipfile

        path = zipfile.Path(root, name)
        return path.read_bytes() if path.exists() else None
    return (root / name).read_bytes() if (root / name).is_file() else None
