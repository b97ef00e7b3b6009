"""Collecting what a function needs from its file, and nothing else.

Imports, functions and classes travel as source. Data travels as the value that it has on the worker, as `@task` would
see it. Any other object, such as a logger, is made again in the job by the statements that made it.
"""

from __future__ import annotations

import ast
import builtins
import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.operators.function import syntax
from airflow_trainjobs.operators.function.module import UNKNOWN, Module, Scope
from airflow_trainjobs.operators.function.siblings import Siblings, imported_modules, is_airflows
from airflow_trainjobs.runtime.inside.function_values import Splitter

Place = tuple[int, int]  # the depth of a scope, and a line: the order in which things were made
_FIRST: Place = (0, 0)
_ALWAYS_THERE = {"__file__", "__name__", "__doc__", "__package__", "__spec__", "__loader__", "trainjob"}
# What `DEVICE = "cuda" if torch.cuda.is_available() else "cpu"` asks about is the job's machine.
_ABOUT_THE_MACHINE = {"is_available", "device_count", "is_bf16_supported", "cpu_count", "list_physical_devices"}
_DATA_MODULES = ("builtins", "datetime", "pendulum", "decimal", "uuid", "pathlib", "numpy")


@dataclass(frozen=True)
class Constant:
    name: str
    plain: Any
    shape: Any
    mentions: list[str]  # the texts in the statements that set it, such as an environment variable's name


class _Unsendable(BadConfig):
    pass


class Gathered:
    """`parts` holds statements and constants, and `main` the function itself without its decorators."""

    def __init__(self, function: Callable[..., Any], siblings: Siblings) -> None:
        self._function = inspect.unwrap(function)
        self._module = Module(self._function)
        self._siblings = siblings
        self.package: str | None = self._module.globals.get("__package__")
        found = self._module.definition(self._function)
        if found is None or not isinstance(found[0], syntax.Function):
            raise BadConfig(f"The source of {function!r} cannot be read. Define it with `def`, in a file.")
        self.written: syntax.Function = found[0]
        scope = found[1]
        self._module.learn_closure(self._function, scope)
        self._seen: dict[str, tuple[Scope, Any]] = {}
        self._parts: dict[object, tuple[Place, ast.stmt | Constant]] = {}
        self._trail = [f"{self.written.name}()"]
        self.main = self._with_defaults(self.written, self._function, scope)
        self.main.decorator_list = []
        self._follow(self.main, scope)

    @property
    def parts(self) -> list[ast.stmt | Constant]:
        return [part for _, part in sorted(self._parts.values(), key=lambda entry: entry[0])]

    def name_of(self, thing: Any) -> str:
        """How the job finds a class or a function, which is sent if it must be. Raises `TypeError` if it cannot."""
        return self._reference(thing)[0]

    def _reference(self, thing: Any) -> tuple[str, Place]:
        module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "<")
        if is_airflows(module) or hasattr(thing, "_airflow_is_task_decorator"):
            raise TypeError(f"Airflow's {name}")
        if found := self._module.definition(thing):
            node, scope = found
            if scope is self._module.top and scope.values.get(node.name, thing) is not thing:
                raise TypeError(f"a {name} that its module has since replaced")
            self._need(node.name, scope, thing)
            return node.name, (scope.depth, node.end_lineno or 0)
        if module == self._module.globals.get("__name__"):
            if self._module.globals.get(name) is not thing:
                raise TypeError(f"a {name} that its module does not name")
            self._need(name, self._module.top)  # such as what `namedtuple` made
            return name, (0, max((item.end_lineno or 0 for item, _ in self._module.top.binders(name)), default=0))
        found_there = sys.modules.get(str(module))
        for part in name.split("."):
            found_there = getattr(found_there, part, None)
        if found_there is not thing:
            raise TypeError(f"a {name} that cannot be imported")
        self._siblings.add(str(module))
        return f"{module}:{name}", _FIRST

    def _refuse(self, problem: str) -> BadConfig:
        first, *rest = self._trail
        return _Unsendable(f"{first} uses {', which uses '.join(rest)}, {problem}")

    def _follow(self, node: ast.stmt, scope: Scope) -> None:
        for inner in syntax.within_scope(node):
            if isinstance(inner, syntax.Import):
                self._import(inner, is_optional=inner is not node)
        try:
            required, optional = syntax.outside_names(node)
        except SyntaxError as error:
            raise BadConfig(
                f"{getattr(node, 'name', self._trail[-1])} cannot be taken out of its file: {error.msg}. "
                "Pass that value as an argument, and return the new one."
            ) from None
        called = {getattr(call.func, "id", None) for call in ast.walk(node) if isinstance(call, ast.Call)}
        for name in sorted(required | optional):
            if name in _ALWAYS_THERE or name == self.main.name or name.startswith("_trainjob_default_"):
                continue
            if name in called and hasattr(builtins, name) and not callable(self._module.globals.get(name, print)):
                continue  # a DAG's `max = 5` cannot be what `max(...)` means
            parts, seen = dict(self._parts), dict(self._seen)
            try:
                self._need(name, scope.owner(name))
            except _Unsendable:
                # A task that is called `format` takes nothing from a function that means Python's own.
                if name in required and not hasattr(builtins, name):
                    raise
                self._parts, self._seen = parts, seen

    def _import(self, node: syntax.Import, *, is_optional: bool) -> None:
        for module in imported_modules(node, self.package):
            if is_airflows(module) and not is_optional:
                raise self._refuse(_IS_AIRFLOWS)
            self._siblings.add(module)

    def _need(self, name: str, scope: Scope, value: Any = UNKNOWN) -> None:
        value = scope.values.get(name, UNKNOWN) if value is UNKNOWN else value
        self._trail.append(name)
        try:
            if name in self._seen:
                other_scope, other = self._seen[name]
                if other_scope is not scope and (other is not value or value is UNKNOWN):
                    raise self._refuse("which is the name of two things in its file. Rename one of them.")
                return
            self._seen[name] = scope, value
            self._take(name, scope, value)
        finally:
            self._trail.pop()

    def _take(self, name: str, scope: Scope, value: Any) -> None:
        binders = scope.binders(name)
        if value is UNKNOWN and (scope is self._module.top or not binders):
            raise self._refuse("which has no value when the task runs. Define it, or pass it as an argument.")
        if _is_airflows(value):
            raise self._refuse(_IS_AIRFLOWS)
        imports = [(statement, node) for statement, node in binders if isinstance(node, syntax.Import)]
        is_installed = any(not self._is_sibling(node) for _, node in imports)
        is_data = value is not UNKNOWN and not is_installed and not self._asks_the_machine(name, scope, set())
        if is_data and self._constant(name, value, [statement for statement, _ in binders]):
            return
        found = self._module.definition(value)
        if found and found[0].name == name and found[1] is scope:
            node = found[0]
            self._module.learn_closure(value, scope)
            self._add(self._with_defaults(node, value, scope) if isinstance(node, syntax.Function) else node, scope)
            self._add_changes(name, scope)
        elif binders and len(imports) == len(binders) and not any(isinstance(item, ast.Try) for item, _ in imports):
            self._add_imports(name, scope, imports)
        elif imports or not self._alias(name, value, is_bound=bool(binders)):
            if not binders:
                raise self._refuse(
                    f"which is a {type(value).__name__} that a job can neither be sent nor make again. "
                    "Make it inside the function, from arguments."
                )
            for statement, _ in binders:
                self._add(statement, scope)
            self._add_changes(name, scope)
            self._add_members(value)

    def _is_sibling(self, node: syntax.Import) -> bool:
        return any(self._siblings.has(module) or is_airflows(module) for module in imported_modules(node, self.package))

    def _asks_the_machine(self, name: str, scope: Scope, seen: set[str]) -> bool:
        """Also whether an import works there, as in `try: import wandb`."""
        seen.add(name)
        for statement, binder in scope.binders(name):
            if not isinstance(binder, ast.Name):
                continue
            if isinstance(statement, ast.Try) and isinstance(statement.body[0], syntax.Import):
                return not self._is_sibling(statement.body[0])
            # A loop that also builds tasks is no part of what sets its variable.
            if isinstance(statement, ast.For | ast.While):
                continue
            for node in syntax.within_scope(statement):
                if getattr(node, "attr", None) in _ABOUT_THE_MACHINE:
                    return True
                if not isinstance(node, ast.Name) or node.id in seen:
                    continue
                if self._asks_the_machine(node.id, scope.owner(node.id), seen):
                    return True
        return False

    def _constant(self, name: str, value: Any, statements: list[ast.stmt]) -> bool:
        splitter, parts, seen = _Exact(self._reference), dict(self._parts), dict(self._seen)
        try:
            plain, shape = splitter.split(value)
        except (TypeError, RecursionError):
            self._parts, self._seen = parts, seen
            return False
        nodes = [node for statement in statements if not isinstance(statement, ast.For) for node in ast.walk(statement)]
        mentions = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        self._parts[name] = splitter.place, Constant(name, plain, shape, mentions)
        return True

    def _alias(self, name: str, value: Any, *, is_bound: bool) -> bool:
        """For a module, a class or a function that a loop or a parameter has given another name."""
        if inspect.ismodule(value) and not is_bound:
            self._add(ast.parse(f"import {value.__name__} as {name}").body[0], self._module.top, _FIRST)
            return True
        qualified = getattr(value, "__qualname__", "<")
        is_made_here = qualified == name or (is_bound and "<locals>" in qualified)
        if not (inspect.isclass(value) or inspect.isroutine(value)) or (is_bound and is_made_here):
            return False
        try:
            reference, place = self._reference(value)
        except TypeError:
            return False
        if reference == name:  # a parameter that is called as its function is
            return name in self._parts or any(getattr(part, "name", None) == name for part in self.parts)
        self._parts[name] = place, Constant(name, reference, {"type": "name"}, [])
        return True

    def _add(self, statement: ast.stmt, scope: Scope, place: Place | None = None) -> None:
        key = (statement.lineno, statement.col_offset, ast.dump(statement))
        if key not in self._parts:
            self._parts[key] = place or (scope.depth, statement.lineno), statement
            self._follow(statement, scope)

    def _add_imports(self, name: str, scope: Scope, imports: list[tuple[ast.stmt, syntax.Import]]) -> None:
        for statement, node in imports:
            if isinstance(statement, ast.If) and len(imports) > 1:  # one of several, by a condition
                self._add(statement, scope)
                continue
            own = copy.copy(node)
            own.names = [alias for alias in node.names if syntax.imported_as(alias) == name]
            self._add(own, scope)

    def _add_changes(self, name: str, scope: Scope) -> None:
        for statement, node in scope.nodes():
            if syntax.changes(node, name):
                self._add(statement, scope)

    def _add_members(self, value: Any) -> None:
        """A registry is filled by the decorators of what it holds."""
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | set) else ()
        for member in members:
            found = self._module.definition(member)
            if found and found[0].decorator_list:
                self._need(found[0].name, found[1], member)

    def _with_defaults(self, written: syntax.Function, function: Any, scope: Scope) -> syntax.Function:
        """A default was worked out when its function was defined, as in `def fit(rate=rate)` in a loop."""
        node, function = copy.deepcopy(written), inspect.unwrap(function)
        values = {name: item.default for name, item in inspect.signature(function).parameters.items()}
        positional = [*node.args.posonlyargs, *node.args.args]
        slots: list[tuple[list[ast.arg], list[Any]]] = [
            (positional[len(positional) - len(node.args.defaults) :], node.args.defaults),
            (node.args.kwonlyargs, node.args.kw_defaults),
        ]
        for arguments, defaults in slots:
            for index, (argument, default) in enumerate(zip(arguments, defaults, strict=True)):
                names = {item.id for item in ast.walk(default) if isinstance(item, ast.Name)} if default else set()
                names = {name for name in names if not hasattr(builtins, name) and name not in _ALWAYS_THERE}
                if not names or any(self._asks_the_machine(name, scope.owner(name), set()) for name in names):
                    continue
                name = f"_trainjob_default_{node.name}_{argument.arg}"
                value = values[argument.arg]
                if self._constant(name, value, []) or self._alias(name, value, is_bound=False):
                    defaults[index] = ast.Name(name, ast.Load())
        return node


_IS_AIRFLOWS = (
    "which is Airflow's, and a job has no Airflow. Pass what it gives as an argument, which may be a template or "
    "another task's result. A plain function can be a helper, and a task cannot."
)


def _is_airflows(value: Any) -> bool:
    if inspect.ismodule(value):
        return is_airflows(value.__name__)
    is_named = inspect.isclass(value) or inspect.isroutine(value)
    return is_airflows(getattr(value, "__module__", None) if is_named else type(value).__module__)


class _Exact(Splitter):
    """Takes only what comes back just as it is."""

    exact_keys = True

    def __init__(self, reference: Callable[[Any], tuple[str, Place]]) -> None:
        self._reference = reference
        self.place = _FIRST  # after the last class that it needs

    def name_of(self, thing: Any) -> str:
        name, place = self._reference(thing)
        self.place = max(self.place, place)
        return name

    def split(self, value: Any) -> tuple[Any, Any]:
        plain, shape = super().split(value)
        is_own_class = bool(shape) and "class" in shape
        if not is_own_class and type(value).__module__.partition(".")[0] not in _DATA_MODULES:
            raise TypeError  # such as a defaultdict
        return plain, shape

    def other(self, value: Any) -> tuple[Any, Any]:
        raise TypeError
