"""The public surface as plain data: names, members, signatures and command lines.

`describe` gives a flat map such as `kvstate.Budget.beam_width`. `breaks` compares two of them.
"""

import enum
import importlib
import inspect
import re
import typing
from contextlib import suppress

import msgspec
import pydantic
import typer

from kvstate.cli.main import build_app
from kvstate.state import LiveState

MODULES = [
    f"kvstate.{name}".rstrip(".")
    for name in (
        *("", "adapters.transformers", "audit", "errors", "files", "gpu", "inspection", "log"),
        *("metrics", "model", "model.schema", "parallel", "policies.adaptive", "router", "state"),
        *("testing", "transfer"),
    )
]
_PROTOCOLS = {f"__{name}__" for name in ("call", "enter", "exit", "iter", "len", "getitem")}
_ONLY_RETURNED = {"SequenceHandle", "Pin", "Hold", "Batch", "LiveState"}  # made of internal parts


def describe(modules=MODULES, documented=None):
    """With `documented`, a plain attribute counts only if it is among those words."""
    facts = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            _describe(facts, f"{module.__name__}.{name}", getattr(module, name), documented)
    return facts


def describe_commands():
    facts = {}
    for name, command in typer.main.get_command(build_app()).commands.items():
        parameters = []
        arguments = (p for p in command.params if p.param_type_name == "argument")
        for parameter in arguments:
            parameters.append([parameter.name, "POSITIONAL_ONLY", _default_of(parameter)])
        for option in (p for p in command.params if p.param_type_name == "option"):
            for flag in (*option.opts, *option.secondary_opts):
                spelling = flag if option.is_flag else f"{flag} VALUE"
                parameters.append([spelling, "KEYWORD_ONLY", _default_of(option)])
        facts[f"kvstate {name}"] = {"signature": parameters}
    return facts


def breaks(released, now):
    """What a program written against `released` could trip over."""
    found = []
    for name, old in released.items():
        if (new := now.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        found += [
            f"{name} has lost {item}"
            for item in old.get("has", ())
            if item not in new.get("has", ())
        ]
        if old.get("value") not in (None, new.get("value")):
            found.append(f"{name} was {old['value']}, and is {new.get('value')}")
        if ("signature" in old) != ("signature" in new) and old:
            found.append(f"{name} is called in another way")
        elif "signature" in old:
            found += [f"{name}: {why}" for why in _call_breaks(old["signature"], new["signature"])]
        elif "signature" in new and not old:
            found.append(f"{name} has become a method")
    return found


def _call_breaks(old, new):
    unmatched = {name: (kind, default) for name, kind, default in new}
    positions = [name for name, kind, _ in new if kind.startswith("POSITIONAL")]
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            if kind not in (other for _, other, _ in new):
                yield f"it no longer takes any number of {name}"
            continue
        at_index = positions[index] if index < len(positions) else None
        match = at_index if kind == "POSITIONAL_ONLY" else name
        if match not in unmatched:
            yield f"{name} is gone"
            continue
        new_kind, new_default = unmatched.pop(match)
        if kind.startswith("POSITIONAL") and match != at_index:
            yield f"{name} is no longer argument {index}"
        if kind != "POSITIONAL_ONLY" and "KEYWORD" not in new_kind:
            yield f"{name} can no longer be given by name"
        if default not in (None, new_default):
            yield f"the default of {name} was {default}, and is {new_default}"
    for name, (kind, default) in unmatched.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and has no default"


def _describe(facts, name, value, documented):
    if inspect.isclass(value):
        bases = [base for base in value.__mro__[1:-1] if _is_public(base)]
        facts[name] = {"has": [f"the base {base.__name__}" for base in bases]}
        if not issubclass(value, enum.Enum) and value.__name__ not in _ONLY_RETURNED:
            with suppress(ValueError):  # an exception without a constructor of its own has none
                facts[f"{name}()"] = {"signature": _signature(value)}
        _describe_members(facts, name, value, set() if value is LiveState else documented)
    elif callable(value) and typing.get_origin(value) is None:
        facts[name] = {"signature": _signature(value)}
        _describe_results(facts, f"{name}()", _hints(value).get("return"), documented)
    elif isinstance(value, tuple):
        facts[name] = {"has": [_text(item) for item in value]}
    else:
        facts[name] = {"value": repr(value)} if isinstance(value, int | str) else {}


def _describe_members(facts, name, kind, documented):
    """Members count wherever among the bases they are defined."""
    own = [base for base in kind.__mro__ if _is_ours(base)]
    for member in (*_fields(kind), *_set_by_init(own, documented)):
        facts[f"{name}.{member}"] = {}
        _describe_results(facts, f"{name}.{member}", _hints(kind).get(member), documented)
    for member in getattr(kind, "__members__", ()):
        facts[f"{name}.{member}"] = {"value": repr(kind[member].value)}
    for member in sorted({member for base in own for member in vars(base)}):
        path, found = f"{name}.{member}", inspect.getattr_static(kind, member)
        if member.startswith("_") and member not in _PROTOCOLS:
            continue
        if isinstance(found, property):
            facts[path] = {}
            _describe_results(facts, path, _hints(found.fget).get("return"), documented)
        elif inspect.isfunction(found) or isinstance(found, classmethod | staticmethod):
            method = getattr(kind, member)
            parameters = _signature(method)[inspect.isfunction(found) :]
            if member in _PROTOCOLS:
                parameters = parameters if member == "__call__" else []
            facts[path] = {"signature": parameters}
            _describe_results(facts, f"{path}()", _hints(method).get("return"), documented)
        elif documented is None or member in documented:
            facts.setdefault(path, {})


def _describe_results(facts, name, hint, documented):
    """The fields of records that calls return, such as `stats()`, though no module exports them."""
    for argument in typing.get_args(hint):
        _describe_results(facts, name, argument, documented)
    if inspect.isclass(hint) and _is_ours(hint) and not _is_public(hint) and name.count(".") < 7:
        computed = inspect.getmembers(hint, lambda member: isinstance(member, property))
        fields = _fields(hint)
        for field in [*fields, *dict(computed)] if fields else ():
            facts[f"{name}.{field}"] = {}
            _describe_results(facts, f"{name}.{field}", _hints(hint).get(field), documented)


def _fields(kind):
    names = []
    for attribute in (
        "__dataclass_fields__",
        "__struct_fields__",
        "_fields",
        "__pydantic_fields__",
    ):
        names += getattr(kind, attribute, ())
    return [name for name in names if not name.startswith("_")]


def _set_by_init(bases, documented):
    names = set()
    for base in bases:
        with suppress(KeyError, OSError, TypeError):  # it has none, or a generated one
            names.update(re.findall(r"self\.([a-z]\w*)", inspect.getsource(vars(base)["__init__"])))
    return sorted(names if documented is None else names & documented)


def _signature(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _text(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _default_of(parameter):
    return None if parameter.required else _text(parameter.default)


def _text(value):
    """A value, in words that stay the same when it moves or its class gains a defaulted field."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, pydantic.BaseModel):
        return f"{type(value).__name__}{value.model_dump(exclude_defaults=True)}"
    if isinstance(value, msgspec.Struct) and value == type(value)():
        return f"{type(value).__name__}()"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def _hints(owner):
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError):  # a name that is imported only for type checking
        return {}


def _is_ours(kind):
    return kind.__module__.startswith("kvstate")


def _is_public(kind):
    if not _is_ours(kind):
        return kind.__module__ in ("builtins", "enum") or kind is pydantic.BaseModel
    return any(kind.__name__ in importlib.import_module(name).__all__ for name in MODULES)
