"""The built-in workload: people chatting with a few assistants."""

import random
from collections.abc import Iterator

from kvstate.simulate.request import Request, key_of

_SYSTEM_PROMPT_LENGTHS = (420, 250, 610, 130)
_SECONDS_BETWEEN_CHATS = 1.0
_SECONDS_TO_REPLY = 20.0
_MOST_TURNS = 12


def chat_workload(*, num_chats: int = 250) -> list[Request]:
    """Chats that overlap in time. Each turn's prompt repeats the chat so far."""
    rng, start = random.Random(0), 0.0
    turns: list[Request] = []
    for chat in range(num_chats):
        start += rng.expovariate(1 / _SECONDS_BETWEEN_CHATS)
        turns += _turns(rng, chat, start)
    turns.sort(key=lambda turn: turn.arrival)
    return [turn._replace(number=number) for number, turn in enumerate(turns, 1)]


def _turns(rng: random.Random, chat: int, now: float) -> Iterator[Request]:
    assistant = min(rng.randrange(len(_SYSTEM_PROMPT_LENGTHS)) for _ in range(2))
    lengths = [_SYSTEM_PROMPT_LENGTHS[assistant]]
    for turn in range(_MOST_TURNS):
        lengths.append(rng.randint(10, 300))
        messages = (key_of((chat, index)) for index in range(1, len(lengths)))
        answer_length = rng.randint(20, 200)
        yield Request(0, now, [key_of(assistant), *messages], lengths[:], answer_length)
        if rng.random() < (0.2 if turn else 0.45):  # those who ask twice tend to stay
            return
        lengths.append(answer_length)
        now += _SECONDS_TO_REPLY * rng.lognormvariate(0, 0.6)
