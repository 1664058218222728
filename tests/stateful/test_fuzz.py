"""The plain fuzzer, whose runs are ten times as long as the state machine's."""

from dataclasses import replace

import pytest

from kvstate import LogConfig
from kvstate.log import replay, verify_log
from specs.driver import Counterexample
from specs.fuzz import play
from specs.plants import PLANTS, planted
from specs.shrink import shrink
from specs.workload import Workload


@pytest.mark.parametrize("seed", range(22))
def test_a_seeded_run_keeps_every_check(seed):
    features = {"hybrid": seed >= 12, "sharing": seed >= 16, "stores": seed >= 20}
    case, failure = play(seed, light=seed % 4 != 0, **features)
    assert failure is None, Counterexample(case, failure)


@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_log_on_disk_verifies_and_its_replay_answers_as_the_cache_does(tmp_path, seed, redact):
    def answers(cache):
        prompts = [] if redact else workload.known
        return [
            cache.available_tokens(),
            replace(cache.stats(), refusals=0, sink_backlog=0),
            *(cache.match(tokens, scope, media=media) for tokens, scope, media in prompts),
            *(cache.can_admit(tokens, scope, media=media) for tokens, scope, media in prompts),
        ]

    log = LogConfig(tmp_path / "log", redact=redact, checkpoint_events=50)
    workload = Workload(seed, overlapped=True, light=True, log=log)
    workload.run(60)
    with workload.driver.cache as cache:
        expected = answers(cache)
        cache.flush()
        assert answers(replay(log.path)) == expected
    assert verify_log(log.path).ok


def test_a_failing_run_is_shrunk_to_a_few_steps():
    (plant,) = (plant for plant in PLANTS if plant.name == "skipped-copy-on-write")
    with planted(plant):
        case, failure = next(run for seed in range(20) if (run := play(seed, light=True)).failure)
        short = shrink(case, failure)
        assert short.run(light=True)[1].name == failure.name
    assert len(short.steps) <= 6
