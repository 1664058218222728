"""A stand-in for vLLM's worker, which knows what every slot of the cache should hold.

A slot holds a hash of all that its KV would depend on. The worker hears only what a real one does,
keeps its own append-only tables, and runs a step as late as vLLM allows. Each step checks every
slot that its attention would read. A connector's loads, in contrast, land as early as they may.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput

from tests.vllm.scheduling import make_output, make_request

VOCABULARY = 3
JUNK = "junk"


class WrongKV(AssertionError):
    """A step would have read a slot that holds something else."""


class Text:
    """A request's tokens, continued on demand by a model whose choice follows from the prefix."""

    def __init__(self, request):
        self.tokens = list(request.all_token_ids)
        adapter = request.lora_request
        self._seed = hash((request.cache_salt, adapter and adapter.lora_path))
        self._pixels = {
            item.mm_position.offset + index: (item.identifier, index)
            for item in request.mm_features
            for index in range(item.mm_position.length)
        }
        self._values = []

    def value(self, position):
        values = self._values
        while len(values) <= position:
            at, before = len(values), values[-1] if values else self._seed
            if at == len(self.tokens):
                self.tokens.append(hash((tuple(self.tokens), 0)) % VOCABULARY)
            values.append(hash((before, self.tokens[at], self._pixels.get(at))))
        return values[position]

    def token(self, position):
        self.value(position)
        return self.tokens[position]


@dataclass
class Offer:
    """What the connector has for a request, and how the transfers go."""

    num_tokens: int
    is_async: bool = False
    fails_at: int | None = None  # this far into the load
    sends: bool = False  # it reads the blocks after the request has ended


@dataclass
class Load:
    name: str
    text: Text
    tables: tuple
    start: int
    end: int
    offer: Offer


@dataclass
class Loads(KVConnectorMetadata):
    loads: list


class Connector(KVConnectorBase_V1, SupportsHMA):
    """It uses only the scheduler's connector interface."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.offers, self.sending, self._starts, self._loads = {}, {}, {}, []

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        assert len(request.block_hashes) >= request.num_tokens // self._size - 1
        offer = self.offers.get(request.request_id, Offer(0))
        self._starts[request.request_id] = num_computed_tokens
        most = request.num_tokens - (not offer.is_async)
        count = max(min(offer.num_tokens, most) - num_computed_tokens, 0)
        return count, offer.is_async and count > 0

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if not num_external_tokens:
            return
        name, tables = request.request_id, blocks.get_block_ids()
        start, offer = self._starts[name], self.offers[name]
        if offer.is_async:  # real connectors find their targets in this way
            fresh = [[block for block in table[start // self._size :] if block] for table in tables]
            assert blocks.get_unhashed_block_ids_all_groups() == fresh
        self._loads.append(
            Load(name, Text(request), tables, start, start + num_external_tokens, offer)
        )
        self.offers[name] = Offer(0, sends=offer.sends)

    def build_connector_meta(self, scheduler_output):
        loads, self._loads = self._loads, []
        return Loads(loads)

    def request_finished_all_groups(self, request, block_ids):
        offer = self.offers.get(request.request_id, Offer(0))
        sends = offer.sends and request.num_output_tokens >= request.max_tokens
        if sends:
            self.sending[request.request_id] = Text(request), block_ids, request.num_tokens - 1
        return sends, None

    @property
    def _size(self):
        return self._vllm_config.cache_config.block_size

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None  # the worker's side


def connect(config, *, on_failure="recompute", connector=Connector):
    config.kv_transfer_config = KVTransferConfig(
        kv_connector=connector.__name__,
        kv_connector_module_path=connector.__module__,
        kv_role="kv_both",
        kv_load_failure_policy=on_failure,
    )
    return config


@dataclass
class _Row:
    text: Text
    tables: list
    position: int
    spoiled_from: int | None = None  # where its load failed


@dataclass
class _Step:
    plan: object
    samples: set
    texts: dict
    report: KVConnectorOutput = field(default_factory=KVConnectorOutput)


class Engine:
    """vLLM's loop around a scheduler, with the stand-in worker."""

    def __init__(self, scheduler, windows=(None,), *, eagle=False, seed=0):
        self.scheduler, self.windows, self.eagle = scheduler, windows, eagle
        self.size, self.random = scheduler.block_size, random.Random(seed)
        self.depth = 1 + scheduler.scheduler_config.async_scheduling
        self.requests, self.outputs, self.errors, self.hits = {}, {}, {}, {}
        self.seen, self.stats = Counter(), []
        self._rows, self._flying, self._receiving = {}, deque(), {}
        self._kv, self._draft_kv = {}, {}

    def add(self, name, tokens, **options):
        request = make_request(self.scheduler, name, list(tokens), **options)
        self.requests.setdefault(name, request)
        self.outputs.setdefault(name, [])
        self.scheduler.add_request(request)

    def step(self, *, transfers_end=True):
        scheduler = self.scheduler
        plan = scheduler.schedule()
        requests = [scheduler.requests[name] for name in plan.num_scheduled_tokens]
        samples = {request.request_id for request in requests if not request.is_prefill_chunk}
        texts = {new.req_id: Text(self.requests[new.req_id]) for new in plan.scheduled_new_reqs}
        for load in self._loads(plan):
            if load.offer.is_async:
                self._receiving[load.name] = load, self._load(load)
        self._flying.append(_Step(plan, samples, texts))
        while len(self._flying) >= (self.depth if requests else 1):
            self._land(self._flying.popleft(), transfers_end)

    def run(self, most_steps=2000):
        for _ in range(most_steps):
            if not self.scheduler.has_requests() and not self._flying:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def _loads(self, plan):
        return plan.kv_connector_metadata.loads if plan.kv_connector_metadata else ()

    def _land(self, step, transfers_end):
        scheduler, plan, report = self.scheduler, step.plan, step.report
        self._update_rows(step)
        self._zero_and_copy(plan)
        for load in self._loads(plan):
            if not load.offer.is_async and (bad := self._load(load)) is not None:
                report.invalid_block_ids.update(self._blocks_from(load, bad))
                self._rows[load.name].spoiled_from = bad
        sampled = self._forward(step)
        if scheduler.connector is not None and transfers_end:
            self._end_transfers(report)
        results = scheduler.update_from_output(plan, make_output(sampled, report))
        if scheduler.num_spec_tokens and self.depth == 1:
            names = [name for name, tokens in sampled.items() if tokens]
            drafts = [[0] * self.random.randint(0, scheduler.num_spec_tokens) for _ in names]
            scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))
        for result in results.values():
            self.stats.append(result.scheduler_stats)
            for output in result.outputs:
                self.outputs[output.request_id] += output.new_token_ids
                if output.error is not None:
                    self.errors[output.request_id] = output.error

    def _update_rows(self, step):
        for new in step.plan.scheduled_new_reqs:
            tables, start = [list(table) for table in new.block_ids], new.num_computed_tokens
            self._rows[new.req_id] = _Row(step.texts[new.req_id], tables, start)
            self.seen["resumed" if new.req_id in self.hits else "hit"] += start > 0
            self.hits.setdefault(new.req_id, start)
        cached = step.plan.scheduled_cached_reqs
        for name, added, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens
        ):
            row = self._rows[name]
            row.position = min(row.position, start)  # vLLM counts drafts in flight as accepted
            if row.spoiled_from is not None and row.position <= row.spoiled_from:
                row.spoiled_from = None
            for table, blocks in zip(row.tables, added or ()):
                table += blocks

    def _zero_and_copy(self, plan):
        offsets, copies = range(self.size), plan.kv_cache_block_copies or ()
        for block in plan.new_block_ids_to_zero or ():
            self.seen["zeroed"] += 1
            self._kv.update({(block, offset): JUNK for offset in offsets})
        assert {source for source, _ in copies}.isdisjoint(target for _, target in copies)
        for source, target in copies:
            self.seen["copied"] += 1
            for memory in (self._kv, self._draft_kv):
                memory.update({(target, at): memory.get((source, at)) for at in offsets})

    def _forward(self, step):
        """Layer by layer, all of a batch's KV is written before any is read."""
        sampled, reads = {}, []
        for name, count in step.plan.num_scheduled_tokens.items():
            row = self._rows[name]
            num_drafts = len(step.plan.scheduled_spec_decode_tokens.get(name, ()))
            rejected = self.random.randint(0, num_drafts)
            self.seen["rejected"] += rejected
            start, end = row.position, row.position + count - rejected
            reach = start + count + self.scheduler.num_lookahead_tokens
            for position in range(start, min(reach, self.scheduler.max_model_len)):
                is_right = position < end and row.spoiled_from is None
                self._write(row.text, row.tables, position, is_right, may_lack=False)
            if row.spoiled_from is None:
                reads.append((name, row, start, end))
            first = start + count - num_drafts if name in step.samples else end + 1
            sampled[name] = [row.text.token(position) for position in range(first, end + 1)]
            if row.spoiled_from is not None:
                sampled[name] = [VOCABULARY] * len(sampled[name])
            row.position = end
        for name, row, start, end in reads:
            with_drafter = self.eagle and not self.requests[name].resumable
            self._read(name, row.text, row.tables, start, end, with_drafter)
        return sampled

    def _write(self, text, tables, position, is_right, *, may_lack):
        for group, table in enumerate(tables):
            block = table[position // self.size]
            assert block or may_lack, "a step would write to the null block"
            slot = block, position % self.size
            self._kv[slot] = (group, text.value(position)) if is_right else JUNK
            self._draft_kv[slot] = text.value(position + 1) if is_right else JUNK

    def _read(self, name, text, tables, start, end, with_drafter=False):
        for group, (table, window) in enumerate(zip(tables, self.windows, strict=True)):
            for position in range(0 if window is None else max(start - window + 1, 0), end):
                slot = table[position // self.size], position % self.size
                where = f"token {position} of {name!r}, in group {group} and block {slot[0]}"
                if not slot[0] or self._kv.get(slot) != (group, text.value(position)):
                    raise WrongKV(where)
                if with_drafter and self._draft_kv[slot] != text.value(position + 1):
                    raise WrongKV(f"the drafter's row for {where}")

    def _load(self, load):
        """Returns the start of the block at which it failed, if it did."""
        bad = None
        if load.offer.fails_at is not None:
            bad = min(load.start + load.offer.fails_at, load.end - 1) // self.size * self.size
        self.seen["loaded" if bad is None else "failed"] += 1
        for position in range(load.start, load.end):
            self._write(
                load.text, load.tables, position, bad is None or position < bad, may_lack=True
            )
        return bad

    def _blocks_from(self, load, start):
        return load.tables[0][start // self.size : -(-load.end // self.size)]

    def _end_transfers(self, report):
        """Only those that earlier steps began: the worker has not heard of later ones."""
        later = {load.name for step in self._flying for load in self._loads(step.plan)}
        report.finished_recving = self._receiving.keys() - later
        for name in report.finished_recving:
            load, bad = self._receiving.pop(name)
            if bad is not None and len(self.windows) == 1:
                report.invalid_block_ids.update(self._blocks_from(load, bad))
            elif bad is not None:
                report.failed_recving.add(name)
        sending = self.scheduler.connector.sending
        report.finished_sending = set(sending)
        for name in report.finished_sending:
            text, tables, end = sending.pop(name)
            self.seen["sent"] += 1
            self._read(name, text, tables, end + self.depth * self.scheduler.num_spec_tokens, end)
