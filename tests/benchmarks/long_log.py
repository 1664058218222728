"""Write the log of a million events that docs/figures.md measures.

python -m tests.benchmarks.long_log FILE [EVENTS]
"""

import random
import sys

from kvstate import CacheConfig, KVCacheManager, ReuseScope

NUM_CHATS, BATCH, VOCABULARY = 3000, 64, range(50_000)


def write(path, num_events):
    """Chats of five tenants, decoded a block at a time, on a pool with a host tier."""
    pick, now, num_requests, running = random.Random(1), 0.0, 0, []
    chats = [list(range(200)) for _ in range(NUM_CHATS)]
    config = CacheConfig(num_blocks=60_000, host_blocks=20_000, verify=False)
    with KVCacheManager(config, log=path, clock=lambda: now) as cache:
        while cache.stats().events <= num_events:
            while len(running) < BATCH:
                chat = pick.randrange(NUM_CHATS)
                if len(chats[chat]) > 2000:
                    del chats[chat][200:]
                chats[chat] += pick.choices(VOCABULARY, k=60)
                num_requests += 1
                scope, name = ReuseScope(salt=f"t{chat % 5}"), f"req-{num_requests}"
                sequence = cache.admit(chats[chat], scope, request_id=name)
                cache.commit(sequence)
                running.append((sequence, chat, sequence.num_tokens + 16 * pick.randint(2, 12)))
            now += 0.3
            cache.flush()  # or a busy machine leaves a gap
            for sequence, chat, length in running:
                cache.extend(sequence, pick.choices(VOCABULARY, k=16))
                cache.commit(sequence)
                if sequence.num_tokens == length:
                    chats[chat] = list(sequence.tokens)
                    cache.release(sequence)
            running = [entry for entry in running if not entry[0].is_released]


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
