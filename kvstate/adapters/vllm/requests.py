"""A vLLM request in kvstate's terms: its name, scope, media and retention."""

import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any, Final

import msgspec
from vllm import envs
from vllm.v1.utils import tensor_data

from kvstate import ConfigError, InvalidArgument, Media, Retention, ReuseScope
from kvstate.model.terms import MAX_NAME_LENGTH

_RANDOM_SUFFIX: Final = re.compile(r"(?<=.)-[0-9a-f]{8}\Z")
_FIRST_CHOICE: Final = re.compile(r"\A0_(?=cmpl-|chatcmpl-|[0-9]+\Z)")
_FIRST_PROMPT: Final = re.compile(r"((?:cmpl|embd|pooling|classify|score)-.+)-0|(resp_.+)_0")
_HEX: Final = re.compile(r"(?:[0-9a-f]{2}){1,64}")

_PRIORITY, _DURATION, _RETENTION = "kvstate_priority", "kvstate_duration", "kvstate_retention"


def name_of(request: Any) -> str:
    """The id that the API returned. Further prompts and choices of one call keep their index."""
    name: str = request.request_id
    if not envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION:
        name = _RANDOM_SUFFIX.sub("", name)
    name = _FIRST_CHOICE.sub("", name)
    if first := _FIRST_PROMPT.fullmatch(name):
        name = first[1] or first[2]
    return _storable(name)


class Scopes:
    """Adapters go by name, as routers know them, unless a name is pointed at other weights."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}

    def of(self, request: Any) -> ReuseScope | None:
        adapter, salt = request.lora_request, request.cache_salt
        if adapter is None and not salt:
            return None
        name = None
        if adapter is not None:
            name, path = adapter.lora_name, adapter.lora_path
            if self._paths.setdefault(name, path) != path:
                name = f"{name}@{_digest(path).hex()[:32]}"
            name = _storable(name)
        return ReuseScope(name, salt_of(salt))


def salt_of(cache_salt: str | None) -> str | None:
    return _storable(cache_salt) if cache_salt else None


def media_of(request: Any, tokens_per_block: int) -> tuple[Media, ...]:
    """What the tokens alone do not say. Items that interleave, as sound in video, become one."""
    if not request.mm_features and request.prompt_embeds is None:
        return ()
    merged: list[Media] = []
    for start, end, digest in sorted(_items(request, tokens_per_block)):
        end = min(end, request.num_tokens)
        if start >= end:
            continue
        if merged and start < merged[-1].end:
            last = merged.pop()
            digest = _digest(repr((last.end, last.digest, start, end, digest)))
            start, end = last.start, max(end, last.end)
        merged.append(Media(start, end, digest))
    return tuple(merged)


def _items(request: Any, size: int) -> Iterator[tuple[int, int, bytes]]:
    for feature in request.mm_features:
        place, name = feature.mm_position, feature.identifier
        # Routers get a digest in hex, so they see vLLM's own hash of the item.
        digest = bytes.fromhex(name) if _HEX.fullmatch(name) else _digest(name)
        yield place.offset, place.offset + place.length, digest
    if (embeds := request.prompt_embeds) is not None:
        for start in range(0, len(embeds), size):  # by the block, so that prefixes are shared
            rows = embeds[start : start + size]
            hasher = sha256(tensor_data(rows))
            hasher.update(bytes((request.prompt_is_token_ids or ())[start : start + size]))
            yield start, start + len(rows), hasher.digest()


def retention_of(request: Any) -> Retention | None:
    """From `extra_args`. The server's `vllm_xargs` are flat, so a retention may be JSON text."""
    extra = request.sampling_params and request.sampling_params.extra_args
    asked = {key: extra[key] for key in extra or () if str(key).startswith("kvstate")}
    if not asked:
        return None
    if asked.keys() == {_RETENTION}:
        return _parsed(asked[_RETENTION])
    if asked.keys() - {_DURATION} != {_PRIORITY}:
        raise InvalidArgument(
            f"give either {_PRIORITY}, with {_DURATION} if it should lapse, or {_RETENTION}, "
            f"not {', '.join(map(str, asked)):.200}"
        )
    priority, duration = asked[_PRIORITY], asked.get(_DURATION)
    return _parsed(
        {
            "ranges": [{"priority": priority, "duration": duration}],
            "decode_priority": priority,
            "decode_duration": duration,
        }
    )


def _parsed(retention: object) -> Retention:
    if isinstance(retention, Retention):
        return retention
    try:
        fields = msgspec.json.decode(retention) if isinstance(retention, str) else retention
        if isinstance(fields, Mapping):
            return Retention(**fields)
    except ConfigError:
        raise
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise InvalidArgument(f"{_RETENTION} cannot be read: {error!s:.200}") from None
    raise InvalidArgument(f"{_RETENTION} must be an object, not {fields!r:.60}")


def _storable(name: str) -> str:
    """Clients choose these names. One that a log could not carry goes by its digest."""
    if 0 < len(name) <= MAX_NAME_LENGTH and name.encode(errors="replace").decode() == name:
        return name
    return f"sha256:{_digest(name).hex()}"


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()
