"""Text: logs of requests in OpenAI's form, and whole conversations as ShareGPT has them."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, groupby
from typing import Any

from msgspec import DecodeError, Struct, json

from kvstate.files import Record
from kvstate.simulate.readers.interleaving import interleave
from kvstate.simulate.readers.reading import Count, Reading, Span, check_size
from kvstate.simulate.request import Request, key_of
from kvstate.tokenizer import load_tokenizer

KEYS = ("messages", "conversations", "conversation", "prompt", "body", "request")
_SECONDS_TO_REPLY = 10.0
_ASSISTANTS = ("gpt", "chatgpt", "bard", "bing", "model", "ai", "bot")
_ROLES = {"human": "user"} | dict.fromkeys(_ASSISTANTS, "assistant")
_PLAIN_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}{% for message in messages %}"
    "{{ message.role }}:\n{{ message.content }}{{ message.tool_calls }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)

Message = dict[str, Any]


class _Usage(Struct):
    completion_tokens: Count | None = None


class _Row(Struct):
    messages: list[Message] | None = None
    conversations: list[Message] | None = None
    conversation: list[Message] | None = None
    prompt: str | None = None
    system: Any = None
    tools: Any = None
    model: Any = None
    cache_salt: str | None = None
    body: "_Row | None" = None  # as in the Batch API's files
    request: "_Row | None" = None
    timestamp: Any = None
    created: Any = None
    session_id: Any = None
    delay: Span | None = None  # in milliseconds, after the reply to the row before
    output_length: Count | None = None
    usage: _Usage | None = None

    @property
    def time(self) -> Any:
        return self.created if self.timestamp is None else self.timestamp


_DECODER = json.Decoder(_Row, strict=False)


def read(records: Iterator[Record], reading: Reading) -> Iterator[Request]:
    decoded = ((record, record.decode(_DECODER)) for record in records)
    first = next(decoded)
    chats, rows = _Chats(first[0], reading), chain([first], decoded)
    time = first[1].time
    is_unreadable = isinstance(time, str) and not reading.seconds(first[0], time, None)
    if time is None or (is_unreadable and not reading.timed):
        sessions = groupby(rows, lambda pair: pair[1].session_id or pair[0])
        yield from interleave((chats.session(list(own)) for _, own in sessions), reading)
        return
    # A conversation's later turns come among other rows. At once, they would hit in any pool.
    later, tickets = list[tuple[float, int, Request]](), count()
    for record, row in rows:
        start = reading.seconds(record, row.time, None)
        for turn in chats.session([(record, row)]):
            heapq.heappush(later, (start + turn.arrival, next(tickets), turn))
        while later and later[0][0] <= start:
            arrival, _, turn = heapq.heappop(later)
            yield turn._replace(arrival=arrival)
    yield from (turn._replace(arrival=arrival) for arrival, _, turn in sorted(later))


class _Chats:
    def __init__(self, first: Record, reading: Reading) -> None:
        if reading.tokenizer is None:
            raise first.error("this is text, and counting its tokens needs --tokenizer")
        self._reading, self._tokenizer = reading, load_tokenizer(reading.tokenizer)
        self._played: set[int] = set()  # the keys of the turns of logged requests
        self._opening: list[int] | None = None  # what the template puts before a reply
        if not self._tokenizer.chat_template:
            self._tokenizer.chat_template = _PLAIN_TEMPLATE
            reading.warn("the tokenizer has no chat template, so a plain one is used")

    def session(self, rows: Iterable[tuple[Record, _Row]]) -> Iterator[Request]:
        replied = None
        for record, row in rows:
            pause = _SECONDS_TO_REPLY if row.delay is None else row.delay / 1000
            for request in self.requests(record, row):
                arrival = 0.0 if replied is None else replied + pause
                replied = arrival + request.output_length * self._reading.seconds_per_token
                yield request._replace(arrival=arrival)

    def requests(self, record: Record, row: _Row) -> Iterator[Request]:
        body = row.body or row.request or row
        given = body.conversations if body.conversations is not None else body.conversation
        if body.messages is None and given is None and body.prompt is None:
            raise record.error("expected `messages`, `conversations` or `prompt`")
        stated = row.output_length or (row.usage and row.usage.completion_tokens) or 0
        try:
            if body.messages is None and given is None:
                found = [Request.of(self._tokenizer.encode(body.prompt), 0.0, stated)]
            else:
                system = [{"role": "system", "content": body.system}] if body.system else []
                messages = list(map(_normal, [*system, *(body.messages or given or ())]))
                ends = self._ends(messages, is_conversation=body.messages is None)
                found = [self._turn(messages, end, body.tools, stated) for end in ends]
        except Exception as error:  # a chat template can raise anything
            raise record.error(f"the tokenizer cannot take these messages: {error}") from None
        for request in found:
            check_size(record, request.input_length)
            if request.input_length:
                yield request.apart(body.model or row.model, body.cache_salt)

    def _ends(self, messages: list[Message], *, is_conversation: bool) -> list[int]:
        """How many messages each of the row's requests has.

        A logged row is one request. If it ends with a reply it may be a whole conversation, so then
        its earlier turns count too, unless they had rows of their own.
        """
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        is_answered = replies[-1:] == [len(messages) - 1]
        ends = [n for n in replies + [len(messages)] * (not is_answered) if n]
        ends = [n for n in ends if messages[n - 1]["role"] not in ("assistant", "system")] or ends
        if is_conversation:
            return ends
        keys = {n: key_of(messages[:n]) for n in (ends if is_answered else ends[-1:])}
        ends = [n for n, key in keys.items() if n == ends[-1] or key not in self._played]
        self._played.update(keys.values())
        return ends

    def _turn(self, messages: list[Message], end: int, tools: Any, stated: int) -> Request:
        tools = json.decode(tools) if isinstance(tools, str) and tools else tools or None
        tokens = self._encode(messages[:end], tools, add_generation_prompt=True)
        if self._opening is None:
            self._opening = tokens[len(self._encode(messages[:end], tools)) :]
        reply = messages[end]["content"] if end < len(messages) else ""
        output_length = len(self._tokenizer.encode(reply, add_special_tokens=False)) or stated
        # A template may rewrite a reply's opening once that reply is history.
        boundary = len(tokens) - len(self._opening)
        return Request.of(tokens, 0.0, output_length)._replace(
            boundaries=(boundary,) * (boundary > 0)
        )

    def _encode(self, messages: list[Message], tools: Any, **options: bool) -> list[int]:
        text = self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens


def _normal(message: Message) -> Message:
    """As chat templates want it: known roles, one text, and the arguments of calls as objects."""
    role = message.get("role") or message.get("from")
    content = message.get("content", message.get("value")) or ""
    if not isinstance(role, str):
        raise ValueError("a message has no `role` or `from`")
    role = role.strip().lower()
    if not isinstance(content, str):
        content = "".join(map(_text_of, content if isinstance(content, list) else [content]))
    for call in message.get("tool_calls") or ():
        with suppress(DecodeError, KeyError, TypeError):
            call["function"]["arguments"] = json.decode(call["function"]["arguments"])
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"role": _ROLES.get(role, role), "content": content}


def _text_of(part: object) -> str:
    """An image's tokens are unknown, but two images must differ."""
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else f"<{key_of(part):x}>"
