"""Which KV heads each rank keeps."""

from dataclasses import replace

from kvstate.errors import ConfigError
from kvstate.gpu import KVShape
from kvstate.model.terms import check_count


def shard_heads(num_heads: int, rank: int, world_size: int) -> slice:
    """Return the rank's slice of the heads. With more ranks than heads, neighbours share one."""
    num_heads = check_count("num_heads", num_heads, 1)
    world_size = check_count("world_size", world_size, 1)
    rank = check_count("rank", rank, 0, world_size - 1)
    if num_heads % world_size and world_size % num_heads:
        raise ConfigError(
            f"{num_heads} heads cannot be split evenly among {world_size} ranks; "
            "one number must divide the other"
        )
    first = rank * num_heads // world_size
    return slice(first, first + max(1, num_heads // world_size))


def shard_shape(shape: KVShape, world_size: int) -> KVShape:
    """The shape of each rank's pool."""
    return replace(shape, num_kv_heads=shard_heads(shape.num_kv_heads, 0, world_size).stop)
