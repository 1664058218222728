"""The names in each public package's `__all__`."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import kvstate
from specs.reference import source
from specs.reference.markdown import code, link, names, paragraphs, table

# For each package: its guide, and the names that come first. The others follow by alphabet.
PACKAGES = {
    "kvstate": (
        "../guides/engine.md",
        "CacheConfig AttentionGroup RecurrentGroup KVCacheManager SequenceHandle Lookup",
    ),
    "kvstate.gpu": ("../guides/pool.md", "BlockPool KVShape BatchTables Batch"),
    "kvstate.adapters.vllm": ("../guides/vllm.md", ""),
    "kvstate.adapters.transformers": ("../guides/transformers.md", "PagedModel"),
    "kvstate.stores": ("../guides/stores.md", "PrefixStore Prefetch"),
    "kvstate.transfer": ("../guides/transfers.md", ""),
    "kvstate.parallel": ("../guides/tensor-parallel.md", "Leader"),
    "kvstate.router": ("../guides/routers.md", "RouterPublisher PublisherStats"),
    "kvstate.log": ("../guides/log.md", "Replay LogReader verify_log Verification"),
    "kvstate.inspection": ("../guides/debugging.md", "Inspector"),
    "kvstate.audit": ("../guides/audit.md", "audit_capture"),
    "kvstate.metrics": ("../guides/metrics.md", ""),
    "kvstate.testing": ("../guides/test-kit.md", "check_manager"),
    "kvstate.policies.adaptive": ("../guides/eviction.md", ""),
    "kvstate.model": ("../internals/verification.md", "ModelState fold step check_state"),
    "kvstate.model.schema": ("events.md", ""),
}
_ONLY_RETURNED = {"Batch", "Expectation", "Lookup", "Prefetch", "Replay"}
_MANAGER_TASKS = {
    "Begin and end": "admit fork reorder release add_dummy_sequences",
    "Add tokens": "append extend grow resolve truncate skip_ahead",
    "Report written KV": "commit commit_all schedule retract",
    "Ask": "match lookup can_admit can_append blocks_needed available_tokens snapshot stats",
    "Keep": "pin pin_prompts unpin hold release_hold expect set_quota expire",
    "Drop": "release_subtree release_scopes clear resize",
    "Follow and close": "subscribe unsubscribe flush close",
}
_TASKS = {"KVCacheManager": _MANAGER_TASKS}
# What only kvstate calls, or another page or class describes.
_LEFT_OUT = """
    kvstate.model.events.*  *.Adaptive.*  *.CacheCollector.*  *.FolderStore.*  *.Cause.*  *.Rule.*
    *.Settings.*  *.CacheConfig.is_sized  *.CacheConfig.sized  *.RecurrentGroup.parts
    *.BlockPool.require_*  *.BlockPool.detach  *.Replay.state  *.Quota.is_void  *.ModelState.begin
    *.Miss.sentence  *.Trial.running
""".split()  # noqa: SIM905


def parts() -> dict[str, str]:
    shown: dict[str, str] = {}  # for each object, the heading under which it stands
    index, sections, errors = [], [], []
    for package, (guide, first) in PACKAGES.items():
        module = source.find(package)
        summary = source.docstring(module).split("\n\n")[0]
        index.append((link(package, package), summary, f"[{guide.split('/')[-1][:-3]}]({guide})"))
        sections += [f"## {package}", summary]
        for name in dict.fromkeys([*first.split(), *map(str, module.exports)]):
            found = source.find(f"{package}.{name}")
            if found.path in shown or not _is_listed(found):
                continue
            shown[found.path] = name
            if found.is_class and any(
                base.name == "KVStateError" for base in (found, *found.mro())
            ):
                title = name if package == "kvstate" else f"{package}.{name}"
                errors.append((code(title), names(found.bases), source.docstring(found)))
            elif found.is_class:
                sections += [f"### {name}", *_class(found, shown)]
            elif found.is_function:
                sections += [f"### {name}", *_function(name, found)]
            else:
                sections += [f"### {name}", source.meaning(found)]
    return {
        "index": table(("Package", "What it has", "Guide"), index),
        "packages": paragraphs(*sections),
        "errors": table(("Error", "Derives from", "Meaning"), errors),
    }


def _is_listed(member: Any) -> bool:
    return not any(fnmatchcase(member.path, pattern) for pattern in _LEFT_OUT)


def _class(owner: Any, shown: dict[str, str]) -> Iterator[str]:
    listed = [member for member in source.members(owner) if _is_listed(member)]
    shared = [member for member in listed if member.path in shown]
    members = [member for member in listed if member.path not in shown]
    settings = getattr(getattr(kvstate, owner.name, None), "model_fields", {})
    declared = [m for m in members if _is_declared(m) and m.name not in settings]
    constructor = owner.members.get("__init__")
    if declared:
        yield _fence("\n".join([f"class {owner.name}:", *map(_declaration, declared)]))
    elif constructor and not settings and owner.name not in _ONLY_RETURNED:
        yield _fence(source.signature(owner.name, constructor, is_constructor=True))
    yield from _description(owner)
    if constructor and owner.name not in _ONLY_RETURNED:
        yield from _description(constructor)
    rows = [(code(n), *_setting(field), source.meaning(owner[n])) for n, field in settings.items()]
    yield table(("Field", "Default", "Range", "Meaning"), rows)
    others = [m for m in members if m not in declared and m.name not in settings]
    described = [member for member in others if source.meaning(member)]
    yield table(
        ("Attribute", "Meaning"),
        [(code(m.name), source.meaning(m)) for m in described if m.is_attribute],
    )
    if bare := [m.name + "()" * m.is_function for m in others if m not in described]:
        yield f"It also has {names(bare)}."
    if shared:
        other = shown[shared[0].path]
        yield f"These are as in {link(other, other)}: {names(m.name for m in shared)}."
    shown |= {member.path: owner.name for member in members}
    yield from _methods(owner.name, {m.name: m for m in described if m.is_function})


def _methods(owner: str, methods: dict[str, Any]) -> Iterator[str]:
    tasks = {task: calls.split() for task, calls in _TASKS.get(owner, {}).items()}
    links = [", ".join(link(name, f"{owner}.{name}") for name in calls) for calls in tasks.values()]
    yield table(("Task", "Calls"), zip(tasks, links))
    for name in dict.fromkeys(chain(*tasks.values(), methods)):
        yield from (f"#### {owner}.{name}", *_function(name, methods[name]))


def _is_declared(member: Any) -> bool:
    """Whether it is a field in the class's body, and no property or attribute of `self`."""
    return bool(member.is_attribute and member.source.startswith(member.name))


def _function(name: str, function: Any) -> Iterator[str]:
    yield _fence(source.signature(name, function))
    yield from _description(function)


def _description(function: Any) -> Iterator[str]:
    for section in function.docstring.parse("google") if function.docstring else ():
        if isinstance(section.value, str):
            yield section.value
        else:
            rows = [(code(each.name), each.description) for each in section.value]
            yield table(("Argument", "Meaning"), rows)


def _declaration(field: Any) -> str:
    annotation = f": {field.annotation}" if field.annotation else ""
    has_plain_value = field.value and not str(field.value).startswith("field(")
    value, comment = f" = {field.value}" if has_plain_value else "", source.comment(field)
    return f"    {field.name}{annotation}{value}{f'  # {comment}' if comment else ''}"


def _setting(field: Any) -> tuple[str, str]:
    """A pydantic field's default and its range."""
    words = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
    bounds = [
        f"{word} {_number(getattr(rule, name))}"
        for name, word in words.items()
        for rule in field.metadata
        if hasattr(rule, name)
    ]
    allowed = re.sub(r"at least (.*), at most", r"\1 to", ", ".join(bounds))
    literal = re.sub(r"\w+=None(, )?", "", repr(field.default))  # it may itself be a setting
    default = _number(field.default) if type(field.default) in (int, float) else code(literal)
    return "required" if field.is_required() else default, allowed


def _number(value: float) -> str:
    if isinstance(value, int) and value >= 1 << 20 and value.bit_count() == 1:
        return "2" + "".join("⁰¹²³⁴⁵⁶⁷⁸⁹"[int(digit)] for digit in str(value.bit_length() - 1))
    return f"{value:,g}"


def _fence(text: str) -> str:
    return "```py\n" + re.sub(r"'([^' ]*)'", r'"\1"', text) + "\n```"
