"""One rank of the tensor-parallel tests: `python -m ... RANK FOLDER` writes its results there."""

import random
import sys
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from kvstate import AttentionGroup, CacheConfig, KVCacheManager, KVStateError, RecurrentGroup
from kvstate.gpu import BatchTables, BlockPool, KVShape, paged_attention
from kvstate.parallel import Follower, Leader, ranks, shard_heads, shard_shape
from kvstate.stores import PrefixStore
from kvstate.transfer import Export, import_sequence, load_prefixes, save_prefixes
from tests.hybrid_traffic import traffic

WORLD_SIZE, HEADS, DIM, WIDTH, VOCABULARY = 2, 4, 8, 16, 5
SHAPE = KVShape(num_layers=2, num_kv_heads=2, head_dim=DIM, layer_groups=(0, 1))
CONFIG = CacheConfig(
    num_blocks=14,
    tokens_per_block=4,
    host_blocks=24,
    groups=(AttentionGroup(), AttentionGroup(window=6)),
)


class Model:
    """Two attention layers, of which a rank computes its own heads."""

    def __init__(self, rank, world_size, config=CONFIG):
        torch.manual_seed(0)
        self.world_size = world_size
        layer_major = rank == 1 and not config.memory_bytes
        shape = replace(shard_shape(SHAPE, world_size), layer_major=layer_major)
        self.pool = BlockPool.from_shape(config, shape)
        self.embedding, self.place = torch.randn(VOCABULARY, WIDTH), torch.randn(64, WIDTH)
        self.layers = [
            [
                torch.randn(count, DIM, WIDTH)[shard_heads(count, rank, world_size)] / 4
                for count in (HEADS, SHAPE.num_kv_heads, SHAPE.num_kv_heads, HEADS)
            ]
            for _ in range(SHAPE.num_layers)
        ]

    def __call__(self, batch, tokens):
        hidden = self.embedding[tokens] + self.place[batch.positions]
        for layer, (*inputs, output) in enumerate(self.layers):
            query, keys, values = (torch.einsum("tw,hdw->thd", hidden, w) for w in inputs)
            self.pool.write(layer, batch.slot_mapping[layer], keys, values)
            attended = paged_attention(self.pool, layer, query, batch)
            update = torch.einsum("thd,hdw->tw", attended, output)
            if self.world_size > 1:
                dist.all_reduce(update)
            hidden = hidden + update
        return hidden


def serve(model):
    """Requests with shared prefixes and two beams, in a pool that must offload."""
    rng, outputs, kinds = random.Random(0), [], set()
    stems = [rng.choices(range(VOCABULARY), k=18) for _ in range(4)]
    with KVCacheManager(CONFIG, model.pool) as cache:
        cache.subscribe(lambda events: kinds.update(event.kind for event in events))
        tables = BatchTables(cache, max_sequences=3)
        leader = Leader(cache, tables) if model.world_size > 1 else None

        def step(batch, tokens):
            if leader:
                leader.send(batch, tokens)
            outputs.append(model(batch, tokens))
            cache.commit_all(batch.sequences)

        for _ in range(10):
            prompt = rng.choice(stems)[: rng.randint(9, 18)]
            first = cache.admit(prompt)
            step(tables.update([first]), prompt[first.num_reused_tokens :])
            if len(prompt) % 4 != 1:  # the window still holds what the last token read
                step(tables.update([first], starts=[len(prompt) - 1]), [0])  # no rank may write it
            beams = [first, cache.fork(first)]
            for _ in range(4):
                tokens = rng.choices(range(2), k=2)
                step(tables.decode(beams, cache.append(beams, tokens)).padded(3), [*tokens, 0])
            for beam in beams:
                cache.release(beam)
    return torch.cat(outputs), kinds


class HybridModel(Model):
    """The same with a recurrent layer after them, and one budget."""

    def __init__(self, rank, world_size):
        states = RecurrentGroup(shapes=[(HEADS // world_size, 4 * DIM)] * 2, dtypes="float32")
        self.config = CacheConfig(
            memory_bytes=16_000 // world_size,
            max_memory_bytes=24_000 // world_size,
            host_bytes=12_000 // world_size,
            tokens_per_block=4,
            groups=(*CONFIG.groups, states),
        )
        super().__init__(rank, world_size, self.config)
        self.mixer = torch.randn(HEADS, 4 * DIM, WIDTH)[shard_heads(HEADS, rank, world_size)] / 16

    def __call__(self, batch, tokens):
        hidden, states = super().__call__(batch, tokens), self.pool.state(1)
        update = torch.zeros_like(hidden)
        for row, source in enumerate(batch.states):
            for token in range(*batch.query_starts[row : row + 2]):
                target = batch.slot_mapping[-1, token]
                states[target] = 0.9 * states[source] + self.mixer @ hidden[token]
                update[token] = torch.einsum("hd,hdw->w", states[source := target], self.mixer)
        if self.world_size > 1:
            dist.all_reduce(update)
        return hidden + update


def serve_hybrid(model):
    """Random traffic with drafts and resizing. It ends with a shrink that no step follows."""
    outputs, kinds = [], set()
    with KVCacheManager(model.config, model.pool) as cache:
        cache.subscribe(lambda events: kinds.update(event.kind for event in events))
        tables = BatchTables(cache, max_sequences=3, max_length=48)
        leader = Leader(cache, tables) if model.world_size > 1 else None

        def step(sequences, slots=None, **bounds):
            batch = (
                tables.update(sequences, **bounds) if bounds else tables.decode(sequences, slots)
            )
            spans = zip(sequences, batch.starts.tolist(), batch.ends.tolist())
            tokens = [token for s, start, end in spans for token in s.tokens[start:end]]
            if leader:
                leader.send(batch, tokens)
            outputs.append(model(batch, tokens))

        list(traffic(cache, 0, 120, step))
        cache.resize(cache.memory_bytes // 3)
        if leader:
            leader.flush()
    return torch.cat(outputs), kinds


def move_kv(model, folder, phase):
    """Each way of moving KV: the tokens that it reused, and the next token's output."""
    config, prompt, results = getattr(model, "config", CONFIG), [1, 2, 3, 4, 0] * 2, {}
    for way in WAYS if phase != "saves" else ["saves"]:
        with KVCacheManager(config, model.pool) as cache:
            tables = BatchTables(cache, max_sequences=1)
            leader = Leader(cache, tables) if model.world_size > 1 else None
            store = PrefixStore(cache, folder / "objects", model="m", deadline=60)

            def step(sequence, cache=cache, tables=tables, leader=leader):
                batch, tokens = tables.update([sequence]), sequence.tokens
                tokens = tokens[sequence.num_committed_tokens :]
                if leader:
                    leader.send(batch, tokens)
                output = model(batch, tokens)[-1]
                cache.commit(sequence)
                return output

            if way == "saves":
                step(sequence := cache.admit(prompt))
                cache.extend(sequence, [3])
                with Export(cache, sequence, model="m") as export:
                    cache.release(sequence)
                    (folder / "export").write_bytes(export.read())
                step(sequence := cache.admit(prompt, max_reuse=0))
                cache.release(sequence)
                save_prefixes(cache, folder / "prefixes", model="m")
                store.save(prompt)
            elif way == "export":
                sequence = import_sequence(cache, (folder / "export").read_bytes(), model="m")
            elif way == "prefixes":
                load_prefixes(cache, folder / "prefixes", model="m")
            elif way == "store":
                store.prefetch([*prompt, 3]).finish()
            if way != "export":
                sequence = cache.admit([*prompt, 3])
            results[way] = sequence.num_committed_tokens, step(sequence)
    return results


WAYS = ("computed", "export", "prefixes", "store")
MOVED = {"plain": Model, "hybrid": HybridModel}


def failure_of(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except KVStateError as error:
        return f"{type(error).__name__}: {error}"
    return None


def lead(model, folder):
    results = {"served": serve(model), "hybrid": serve_hybrid(HybridModel(0, WORLD_SIZE))[0]}
    for name, kind in MOVED.items():
        (folder / name).mkdir()
        move_kv(kind(0, WORLD_SIZE), folder / name, "saves")
        results["moved", name] = move_kv(kind(0, WORLD_SIZE), folder / name, "loads")
    with KVCacheManager(CONFIG, model.pool) as cache:
        Leader(cache, BatchTables(cache, max_sequences=1))
        results["saving"] = failure_of(save_prefixes, cache, folder / "saved", model="m")
    for _ in LOSSES:
        with KVCacheManager(CONFIG, model.pool) as cache:
            tables = BatchTables(cache, max_sequences=1)
            leader, sequence = Leader(cache, tables), cache.admit([1, 2])
            results["payload"] = failure_of(leader.send, tables.update([sequence]), object())
            for _ in range(3):
                leader.send(tables.update([sequence]))
    results["closed"] = failure_of(leader.send, None)
    for case in ("misfit", "late"):
        with KVCacheManager(CONFIG, model.pool) as cache:
            if case == "late":
                cache.admit([1])
            results[case] = failure_of(Leader, cache, BatchTables(cache, max_sequences=1))
    results["role"] = failure_of(Follower, model.pool)
    return results | {case: ending_of(lead_to_an_end, model, case) for case in ENDINGS}


ENDINGS = ("idle", "error between steps", "error within a step")


def ending_of(run, model, case):
    """In a group of its own, which a failure leaves unusable."""
    group = dist.new_group(timeout=timedelta(seconds=60))
    try:
        run(model, case, group)
    except Exception as error:
        return type(error).__name__
    return "clean"


def lead_to_an_end(model, case, group):
    with KVCacheManager(CONFIG, model.pool) as cache:
        tables = BatchTables(cache, max_sequences=1)
        leader = Leader(cache, tables, group=group)
        if case == "idle":
            time.sleep(0.5)
            return
        if case == "error within a step":
            ranks._WAIT_AFTER_ERROR = timedelta(seconds=0.2)
            leader.send(tables.update([cache.admit([1])]))
        raise ZeroDivisionError


def follow_to_an_end(model, case, group):
    follower = Follower(model.pool, group=group)
    if case == "idle":
        group.set_timeout(timedelta(seconds=0.1))
    for _ in follower:
        dist.all_reduce(torch.ones(1), group=group)


LOSSES = {  # what becomes of the events of a message, and how many messages are then unread
    "first event": (lambda events: events[1:], 3),
    "last event": (lambda events: events[:-1], 3),
    "step": (None, 1),
}


def follow_hybrid(model):
    """The outputs, and the pool's size whenever the rank waits for a message."""
    follower, sizes = Follower(model.pool), []
    receive = follower._channel.receive
    follower._channel.receive = lambda: sizes.append(model.pool.num_bytes) or receive()
    return torch.cat([model(*step) for step in follower]), sizes


def follow(model, folder):
    results = {"served": torch.cat([model(*step) for step in Follower(model.pool)])}
    results["hybrid"], results["sizes"] = follow_hybrid(HybridModel(1, WORLD_SIZE))
    for kind in MOVED.values():
        for _ in range(1 + len(WAYS)):
            fresh = kind(1, WORLD_SIZE)
            for step in Follower(fresh.pool):
                fresh(*step)
    list(Follower(BlockPool.from_shape(CONFIG, SHAPE)))  # with twice rank 0's heads
    decode_events = ranks.decode_events
    for case, (lose, num_unread) in LOSSES.items():
        follower = Follower(Model(1, WORLD_SIZE).pool)
        if lose:
            ranks.decode_events = lambda *given, lose=lose: lose(decode_events(*given))
        else:
            next(follower)
            follower._channel.receive()
        results[case] = [failure_of(next, follower) for _ in range(2)]
        ranks.decode_events = decode_events
        for _ in range(num_unread):
            follower._channel.receive()
    smaller = Model(1, WORLD_SIZE, CONFIG.model_copy(update={"num_blocks": 9}))
    results["misfit"] = failure_of(Follower, smaller.pool)
    results["late"] = failure_of(Follower, model.pool)
    return results | {case: ending_of(follow_to_an_end, model, case) for case in ENDINGS}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(folder / "store"), WORLD_SIZE),
        rank=rank,
        world_size=WORLD_SIZE,
        timeout=timedelta(seconds=120),
    )
    torch.save((follow if rank else lead)(Model(rank, WORLD_SIZE), folder), folder / f"{rank}.pt")
    dist.destroy_process_group()
