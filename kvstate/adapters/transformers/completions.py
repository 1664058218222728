"""The results of `generate`: one completion for each sequence, or transformers' padded rows."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteriaList

from kvstate.adapters.transformers.options import Options
from kvstate.adapters.transformers.prompts import Prompt


@dataclass(frozen=True, slots=True)
class Completion:
    """One continuation of one prompt, as `PagedModel.generate` returns it."""

    prompt_index: int
    tokens: list[int]  # the new ones, with the one that ended it and without padding
    num_reused_tokens: int  # of the prompt
    score: float | None = None  # a beam's, with `output_scores=True`
    logits: Tensor | None = field(default=None, compare=False, repr=False)  # `output_logits=True`


class RecordedStops(StoppingCriteriaList):
    """Stopping criteria that remember how many tokens each row had when it ended.

    The output alone does not tell: the padding token may also be one that the model wrote.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[int, int] = {}

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        ended = super().__call__(input_ids, scores, **options)
        for row in ended.nonzero().flatten().tolist():
            self.lengths.setdefault(row, input_ids.shape[1])
        return ended


def read_completions(
    output: Any, stops: RecordedStops, *, width: int, first_prompt: int, num_reused: list[int]
) -> list[Completion]:
    """`width` is the length of the padded prompts, and `num_reused` has an entry for each."""
    per_prompt = len(output.sequences) // len(num_reused)
    beam_rows, scores = output.get("beam_indices"), output.get("sequences_scores")
    completions = []
    for row, tokens in enumerate(output.sequences[:, width:].tolist()):
        if beam_rows is None:
            rows = [row] * (stops.lengths.get(row, width + len(tokens)) - width)
        else:
            rows = [source for source in beam_rows[row].tolist() if source >= 0]
        logits = None
        if output.logits is not None and rows:
            logits = torch.stack([output.logits[step][at] for step, at in enumerate(rows)])
        prompt = row // per_prompt
        score = None if scores is None else float(scores[row])
        completions.append(
            Completion(
                first_prompt + prompt, tokens[: len(rows)], num_reused[prompt], score, logits
            )
        )
    return completions


def whole_sequences(prompts: list[Prompt], new_tokens: list[Tensor], options: Options) -> Tensor:
    """Each prompt as it was given, and then the new tokens of one of its rows, from any turn."""
    ends = pad_sequence(new_tokens, batch_first=True, padding_value=options.fill_token)
    width = max(len(prompt.given) for prompt in prompts)
    starts = left_padded([prompt.given for prompt in prompts], width, options.pad_token or 0)
    starts = starts.to(ends.device).repeat_interleave(len(ends) // len(prompts), dim=0)
    return torch.cat([starts, ends], dim=1)


def left_padded(rows: list[list[int]], width: int, pad: int) -> Tensor:
    return torch.tensor([[pad] * (width - len(row)) + row for row in rows])
