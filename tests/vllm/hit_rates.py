"""A trace's hit rate through vLLM's real scheduler: `make vllm-hit-rates TRACE=trace.jsonl`.

The trace is in Mooncake's format. Requests run one at a time in its order, from a cold cache, with
no model, and each generates one token. The rate is hits over queries, from the counters that vLLM
gives Prometheus.
"""

import argparse

from kvstate.files import Source
from kvstate.simulate.trace import read_trace
from tests.vllm.scheduling import STOCK, make_config, make_output, make_request, make_scheduler

MANAGERS = {"stock": STOCK, "lru": {}, "adaptive": {"policy": "adaptive"}}


def hit_rate(trace, options, pool_tokens, block_size):
    length = max(request.input_length for request in trace) + 1
    if length > pool_tokens:
        raise SystemExit(f"the trace has a request of {length:,} tokens, more than the pool holds")
    config = make_config(max_model_len=length, max_num_batched_tokens=8192)
    num_blocks = pool_tokens // block_size + 1
    scheduler = make_scheduler(config, options, num_blocks=num_blocks, block_size=block_size)
    hits = queries = 0
    for item in trace:
        request = make_request(scheduler, str(item.number), item.prompt().tolist())
        scheduler.add_request(request)
        while not request.is_finished():
            plan = scheduler.schedule()
            sampled = {request.request_id: [] if request.is_prefill_chunk else [item.output_token]}
            stats = scheduler.update_from_output(plan, make_output(sampled))[0].scheduler_stats
            hits += stats.prefix_cache_stats.hits
            queries += stats.prefix_cache_stats.queries
    scheduler.shutdown()
    return hits / queries


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--pool-tokens", type=int, default=3_000_000)
    parser.add_argument("--block-size", type=int, default=16)
    asked = parser.parse_args()
    with Source(asked.trace) as source:
        trace = list(read_trace(source))
    rates = {}
    for name, options in MANAGERS.items():
        rate = rates[name] = hit_rate(trace, options, asked.pool_tokens, asked.block_size)
        times = f", {rate / rates['stock']:.2f} times stock's" if rates["stock"] else ""
        print(f"{name:9}{rate:7.2%}{times}", flush=True)


if __name__ == "__main__":
    main()
