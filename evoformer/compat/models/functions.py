"""Tells whether one of a model's functions, outside any layer, is a version that we know."""

from types import FunctionType, ModuleType

from evoformer.compat.models import known, reach


def defined_in(module: ModuleType, name: str) -> FunctionType | None:
    function = vars(module).get(name)
    is_own = isinstance(function, FunctionType) and function.__globals__ is vars(module)
    return function if is_own else None


def row_of(function: FunctionType) -> known.Row:
    module = function.__globals__["__name__"]
    digest = reach.read(object, function, (f"{module.partition('.')[0]}.",)).digest
    return known.Row(f"{module}.{function.__name__}", digest, True, [], {})


def is_known(function: FunctionType) -> bool:
    found = row_of(function)
    return any(r.code == found.code and r.is_served for r in known.table().get(found.name, []))
