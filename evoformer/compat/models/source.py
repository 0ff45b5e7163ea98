"""What a live function's source says, in a form that no comment, layout or Python changes.

Bytecode differs between Pythons, so the source is what is compared with the table. It counts
only if it compiles, here and now, to the function that is running.
"""

import ast
import contextlib
import functools
import warnings
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_IDLE_FIELDS = frozenset({"annotation", "returns", "type_comment", "kind", "ctx"})


class Definition(NamedTuple):
    """Less its decorators and defaults, which are read from the live function."""

    text: str
    outer_names: tuple[tuple[str, ...], ...]  # such as ("torch", "nn", "functional", "linear")
    attributes: frozenset[str]  # every name after a dot, and every string that could be one
    # The text of the `if` or `try` that binds a global, where what is installed decides that.
    optional: dict[str, str]


class _File:
    def __init__(self, content: bytes, name: str) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(content, name)
            module = compile(tree, name, "exec", dont_inherit=True)
        self._codes = list(_codes_in(module))
        self._tree = tree
        self._definitions: dict[CodeType, Definition | None] = {}
        self._branches = {
            name: statement
            for statement in tree.body
            if isinstance(statement, ast.If | ast.Try) and not _is_script(statement)
            for name in _bound_in(statement)
        }

    def definition(self, live: CodeType) -> Definition | None:
        namesakes = (code for code in self._codes if code.co_name == live.co_name)
        code = next((code for code in namesakes if _essence(code) == _essence(live)), None)
        if code is not None and code not in self._definitions:
            self._definitions[code] = self._define(code)
        return code and self._definitions[code]

    def _define(self, code: CodeType) -> Definition | None:
        around = _nodes_around(self._tree, code.co_firstlineno)
        nodes = [n for n in around if isinstance(n, _Function) and _is_source_of(n, code)]
        if len(nodes) != 1:
            return None
        node, body = nodes[0], _body(nodes[0])
        outer_names = sorted(set(_outer_names(body, _locals_of(node))))
        words = [_word(inner) for statement in body for inner in _walk(statement)]
        branches = {n[0]: self._branches[n[0]] for n in outer_names if n[0] in self._branches}
        kinds = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
        extras = bool(node.args.vararg), bool(node.args.kwarg)
        return Definition(
            f"{_parameters(node)}{kinds}{extras}{_text(body)}",
            tuple(outer_names),
            frozenset(filter(str.isidentifier, words)),
            {name: _branch_text(statement) for name, statement in branches.items()},
        )


_files: dict[str, _File] = {}


def definition(function: FunctionType) -> Definition | None:
    """None if the function has no source, or is not what its source now says."""
    code = function.__code__
    if code.co_filename in _files and (found := _files[code.co_filename].definition(code)):
        return found
    with contextlib.suppress(AttributeError, KeyError, OSError, SyntaxError, ValueError):
        content = function.__globals__["__spec__"].loader.get_data(code.co_filename)
        _files[code.co_filename] = _File(content, code.co_filename)
        return _files[code.co_filename].definition(code)
    return None


def _is_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in _text(statement.test)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _essence(value: object) -> Hashable:
    """Of compiled code, all but its place in a file."""
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        steps = value.co_code, getattr(value, "co_exceptiontable", None)
        form = value.co_flags, value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
        return names, steps, form, tuple(map(_essence, value.co_consts))
    return frozenset(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _nodes_around(parent: ast.AST, line: int) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if _first_line(node) <= line <= getattr(node, "end_lineno", line):
            yield node
            yield from _nodes_around(node, line)


def _first_line(node: ast.AST) -> int:
    return getattr([*getattr(node, "decorator_list", ()), node][0], "lineno", 0)


@functools.cache
def _branch_text(statement: ast.stmt) -> str:
    return _text(statement)


def _is_source_of(node: _Function, code: CodeType) -> bool:
    name = getattr(node, "name", "<lambda>")
    return name == code.co_name and _first_line(node) == code.co_firstlineno


def _text(node: object) -> str:
    """Not ast.dump, which shows the fields that each Python adds, even when they are empty."""
    if isinstance(node, list):
        return f"[{','.join(_text(item) for item in node if not _is_idle(item))}]"
    if isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign([node.target], node.value)
    if isinstance(node, ast.JoinedStr):  # some Pythons put empty strings between its parts
        return f"f{_text([part for part in node.values if getattr(part, 'value', 1) != ''])}"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_text(value)}" for name, value in sorted(_fields(node)))
    return f"{type(node).__name__}({','.join(fields)})"


def _fields(node: ast.AST) -> Iterator[tuple[str, object]]:
    for name, value in ast.iter_fields(node):
        if name not in _IDLE_FIELDS and value is not None and value != []:
            yield name, value


def _is_idle(node: object) -> bool:
    """A docstring, or a string that serves as a comment."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for _, value in _fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and not _is_idle(child):
                yield child


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in _children(node):
        yield from _walk(child)


def _word(node: ast.AST) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return node.attr if isinstance(node, ast.Attribute) else ""


def _body(node: _Function) -> list[ast.AST]:
    statements = node.body if isinstance(node.body, list) else [node.body]
    return [statement for statement in statements if not _is_idle(statement)]


def _parameters(node: _Function) -> list[str]:
    given = node.args
    every = *given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg
    return [parameter.arg for parameter in every if parameter]


def _locals_of(node: _Function) -> set[str]:
    bound = {name for statement in _body(node) for name in _bound_in(statement)}
    declared = (inner.names for inner in _walk(node) if isinstance(inner, ast.Global))
    return bound.union(_parameters(node)).difference(*declared)


def _bound_in(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds in its own scope."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.Lambda | _Comprehension):
        if isinstance(node, ast.ExceptHandler) and node.name:
            yield node.name
        for child in _children(node):
            yield from _bound_in(child)


def _outer_names(nodes: list[ast.AST], bound: set[str]) -> Iterator[tuple[str, ...]]:
    for node in nodes:
        start, attributes = node, []
        while isinstance(start, ast.Attribute):
            attributes.append(start.attr)
            start = start.value
        if isinstance(start, ast.Name):
            if start.id not in bound:
                yield start.id, *reversed(attributes)
        elif isinstance(node, _Function):
            yield from _outer_names([node.args, *getattr(node, "decorator_list", ())], bound)
            yield from _outer_names(_body(node), bound | _locals_of(node))
        elif isinstance(node, _Comprehension):
            targets = (name for loop in node.generators for name in _bound_in(loop.target))
            yield from _outer_names(list(_children(node)), bound.union(targets))
        else:
            yield from _outer_names(list(_children(node)), bound)
