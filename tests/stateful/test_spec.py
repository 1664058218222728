import json
from dataclasses import fields

import pytest
from typer import Exit

from kvstate.model import GroupLayout, Layout, ModelState
from kvstate.model.blocks import GroupModel
from kvstate.model.state import SequenceModel
from specs import soak
from specs.generate import STATE, documents
from specs.memory import is_flat


def test_the_generated_files_are_not_stale():
    stale = [path.name for path, text in documents().items() if path.read_text() != text]
    assert not stale, "run `python -m specs.generate`"


def test_the_spec_states_every_variable_of_the_model():
    group = GroupModel(Layout(1, (GroupLayout(1),), True), 0)
    assert {owner: set(names) for owner, names in STATE.items()} == {
        "cache": {field.name for field in fields(ModelState)},
        "group": set(vars(group)),
        "block": {*group.space.kinds, *group.places.kinds},
        "position": set(group.tree.table.kinds),
        "sequence": {field.name for field in fields(SequenceModel)},
    }


def test_a_soak_compares_after_each_pass(tmp_path, capsys, monkeypatch):
    trace = tmp_path / "trace.jsonl"
    lines = [
        {"timestamp": n, "input_length": 1100, "output_length": 90, "hash_ids": [n % 3, n % 7, n]}
        for n in range(40)
    ]
    trace.write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr(soak, "resident_megabytes", iter([100.0, 100.0, 120.0]).__next__)
    with pytest.raises(Exit) as stop:
        soak.main(trace, passes=3, pool_tokens=16_000)
    output = capsys.readouterr().out
    assert "pass 3: 120 requests" in output
    assert "no divergence; memory GROWS" in output
    assert stop.value.exit_code == 1


def test_memory_is_flat_after_warming_up_but_not_with_a_leak():
    assert is_flat([50, 90, 99, 100, 101, 100, 100, 130, 100, 101])
    assert not is_flat([100 + 2 * number for number in range(10)])
