import pytest

from kvstate import CacheConfig, KVCacheManager, LogConfig, ReuseScope


class Story:
    """A logged cache with blocks of four tokens, and a clock that moves only when it is set."""

    def __init__(self, path, log_options, **settings):
        self.log, self.now = path, 0.0
        config = CacheConfig(**{"num_blocks": 8, "tokens_per_block": 4, **settings})
        self.cache = KVCacheManager(
            config, log=LogConfig(path, **log_options), clock=lambda: self.now
        )

    def serve(self, name, tokens, **options):
        sequence = self.cache.admit(list(tokens), request_id=name, **options)
        self.cache.commit(sequence)
        self.cache.release(sequence)

    def churn(self, count):
        """Seven prompts in turn, of which the usual pool keeps fewer."""
        for number in range(count):
            self.now += 1
            self.serve(f"r{number}", range(number % 7 * 100, number % 7 * 100 + 8))
        return self


@pytest.fixture
def begin(tmp_path):
    stories = []

    def begin(log=(), **settings):
        stories.append(Story(tmp_path / f"run{len(stories)}.kvlog", dict(log), **settings))
        return stories[-1]

    yield begin
    for story in stories:
        story.cache.close()


@pytest.fixture
def eviction(begin):
    """`first` is cached at 0 s, evicted for `flood` at 30 s, and missed by `again`, which leaks."""
    story = begin()
    story.serve("first", range(9))
    story.now = 30.0
    story.serve("flood", range(100, 132))
    story.now = 40.0
    story.cache.admit(list(range(9)), request_id="again")
    story.now = 45.0
    story.serve("last", [100, 101, 102, 103, 104, 7, 7])
    story.cache.close()
    return story.log


@pytest.fixture
def flood(begin):
    """A quiet tenant hits at 10 s, is flooded out by a noisy one from 20 s, and misses at 40 s."""
    story, quiet = begin(), ReuseScope("legal", "quiet-secret")
    for story.now in (0, 10):
        story.serve(f"quiet-{story.now}", range(8), scope=quiet)
    for story.now in (20, 21, 22, 23):
        prompt = range(100 * story.now, 100 * story.now + 8)
        story.serve(f"noisy-{story.now}", prompt, scope=ReuseScope(salt="noisy-secret"))
    story.now = 40
    story.serve("quiet-40", range(8), scope=quiet)
    story.cache.close()
    return story.log
