"""The driver's random workload, with what the inspector's answers are compared with."""

from specs.hybrids import HybridWorkload
from specs.workload import Workload


class Recorded(Workload):
    """Names each admission. Keeps every event, and a snapshot after each command."""

    def __init__(self, seed, log, config=None, **options):
        options.setdefault("overlapped", config is None and seed % 2 == 1)
        super().__init__(seed, config, light=True, log=log, **options)
        self.cache, self.events, self.snapshots = self.driver.cache, [], {}
        self._earlier = []
        self.cache.subscribe(self._note)
        admit = self.cache.admit
        self.cache.admit = lambda *args, **options: admit(
            *args, **{**options, "request_id": f"r{len(self.events)}"}
        )

    def played(self, num_moves):
        """With more whole requests and more ticks than usual, so that misses and ages vary."""
        for _ in range(num_moves // 3):
            self.run(2)
            self.run_request()
            self.tick()
        return self

    def served(self, num_requests):
        for _ in range(num_requests):
            self.run_request()
        return self

    def prompt(self, least_new=0):
        """Some prompts come back long after their blocks have gone."""
        self._earlier += self.known[-1:]
        if self._earlier and self.chance(2):
            self.known = [self.random.choice(self._earlier)] * 4
        return super().prompt(least_new)

    def _note(self, events):
        self.events += events
        self.snapshots[events[-1].number] = self.cache.snapshot()


class RecordedHybrid(Recorded, HybridWorkload):
    """With an arena, a recurrent group or sparse windows. Keeps the counters too."""

    def __init__(self, seed, log):
        self.stats = {}
        super().__init__(seed, log)

    def played(self, num_moves):
        for _ in range(num_moves // 3):
            super().played(3)
            self.stats[max(self.snapshots, default=0)] = self.cache.stats()
        return self
