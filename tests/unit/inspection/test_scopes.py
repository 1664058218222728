"""Who takes the cache, and who evicts whom."""

import json
import re
from collections import Counter

import pytest

from kvstate import ReuseScope
from kvstate.inspection import Inspector
from tests.unit.inspection.oracle import cached_blocks
from tests.unit.inspection.workload import Recorded


def test_a_flood_is_named_with_its_victim(flood, run_cli):
    with Inspector(flood) as inspector:
        summary = inspector.summary()
    noisy, quiet = ReuseScope(salt="noisy-secret"), ReuseScope("legal", "quiet-secret")
    uses = [(u.scope, u.requests, u.cached_blocks, u.misses["evicted"]) for u in summary.scopes]
    assert uses == [(noisy, 4, 6, 0), (quiet, 3, 2, 7)]
    pairs = [(d.evictor, d.scope, d.num_blocks, d.num_missed_tokens) for d in summary.displacements]
    assert pairs == [(noisy, quiet, 2, 7), (quiet, noisy, 2, 0)]
    out = run_cli("summary", flood)[1]
    assert re.search(r"salt=noisy-secret +lora=legal salt=quiet-secret +2 +7\n", out)


@pytest.mark.parametrize("command", ["summary", "watch"])
def test_hidden_salts_have_the_aliases_that_the_summary_lists(flood, run_cli, command):
    scopes = json.loads(run_cli("summary", flood, "--json")[1])["scopes"]
    for form in ([], ["--json"]):
        out = run_cli(command, flood, "--hide-salts", *form)[1]
        assert "secret" not in out
        assert [scope["alias"] in out for scope in scopes] == [True, True]


@pytest.mark.parametrize("log", [{}, {"redact": True}, {"max_bytes": 16384}], ids=str)
def test_an_alias_begins_with_the_label_of_the_tenant_s_quota(begin, log):
    story = begin(log)
    story.cache.set_quota("secret", label="bank")
    for _ in range(100):
        story.serve("r", range(8), scope=ReuseScope(salt="secret"))
        story.cache.flush()
    with Inspector(story.log) as inspector:
        (use,) = inspector.summary(show_salts=False).scopes
        assert bool(inspector.reader.first_event) == ("max_bytes" in log)
    assert re.fullmatch("bank#[0-9a-f]{8}", use.scope.salt)


def test_an_alias_cannot_be_looked_up_from_another_log(begin):
    aliases = set()
    for story in (begin(), begin()):
        story.serve("r", range(8), scope=ReuseScope(salt="acme"))
        with Inspector(story.log) as inspector:
            aliases.add(inspector.summary().scopes[0].alias)
    assert len(aliases) == 2


@pytest.mark.parametrize("seed", range(4))
def test_the_scopes_add_up_and_have_what_the_cache_has(tmp_path, seed):
    work = Recorded(seed, tmp_path / "log").played(60)
    with work.cache, Inspector(tmp_path / "log") as inspector:
        for event, snapshot in list(work.snapshots.items())[::9]:
            summary = inspector.summary(start=event // 2, stop=event + 1, periods=1)
            cached = Counter(scope for _, scope, _ in cached_blocks(snapshot))
            assert Counter({use.scope: use.cached_blocks for use in summary.scopes}) == cached
            misses = sum((Counter(use.misses) for use in summary.scopes), Counter())
            assert misses == Counter(summary.misses)
            missed = sum(pair.num_missed_tokens for pair in summary.displacements)
            assert missed == misses["evicted"] + misses["window"]
            evicted = sum(summary.removed.get(cause, 0) for cause in ("evicted", "window"))
            assert sum(pair.num_blocks for pair in summary.displacements) == evicted
