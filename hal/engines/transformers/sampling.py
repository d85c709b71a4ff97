"""Choose tokens so that a seed gives one result, however the work is batched.

A token is the argmax of its log-probability over the temperature plus Gumbel noise, and the noise
depends only on the seed, the prompt's index and the token's position. Verifying a draft is then a
comparison with the token that would have been drawn anyway, so speculation changes no output.
"""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

NO_TOKEN = -1  # Drawn where the scores ban every token.

# Beyond these, float32 cannot divide by a temperature, and the cut-offs no longer change.
_COLDEST, _HOTTEST = 1e-30, 1e30


def sample(
    logits: Tensor,
    places: list[tuple[int, int]],
    temperature: float,
    seed: int,
    penalised: Tensor | None = None,
    cut_off: Callable[[Tensor], Tensor] | None = None,
) -> list[tuple[int, float]]:
    """Return a token and the model's log-probability of it, for each row of logits.

    The log-probability is NaN in a row whose logits are not finite.

    Args:
        logits: [N, vocabulary].
        places: Each row's (prompt index, position).
        penalised: Scores to choose by in place of the logits, with -inf for a banned token.
        cut_off: Given the scores over the temperature, sets those that may not be drawn to -inf.
    """
    if not places:
        return []
    logprobs = logits.float().log_softmax(dim=-1)
    scores = logprobs if penalised is None else penalised
    banned = None if penalised is None else penalised.isneginf()
    if temperature > 0:
        if cut_off is not None:
            # A row that is NaN fails by itself, and must not make a cut-off raise for all rows.
            gaps = (scores - scores.amax(dim=-1, keepdim=True)).nan_to_num(neginf=-torch.inf)
            cut = cut_off(gaps / min(max(temperature, _COLDEST), _HOTTEST)).isneginf()
            banned = cut if banned is None else banned | cut
        gumbel = _gumbel_noise(scores, places, seed)
        # Both weights are at most 1, so that no temperature overflows.
        scores = scores * min(1 / temperature, 1.0) + gumbel * min(temperature, 1.0)
        if banned is not None:
            scores = scores.masked_fill(banned, -torch.inf)
    tokens = scores.argmax(dim=-1)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    if banned is not None:
        tokens = tokens.masked_fill(banned.all(dim=-1), NO_TOKEN)
    return list(zip(tokens.tolist(), chosen.tolist(), strict=True))


def _gumbel_noise(scores: Tensor, places: list[tuple[int, int]], seed: int) -> Tensor:
    waits = torch.empty_like(scores)
    generator = torch.Generator(scores.device)
    for row, (prompt, position) in zip(waits, places, strict=True):
        key = hashlib.blake2b(f"{seed} {prompt} {position}".encode(), digest_size=7).digest()
        row.exponential_(generator=generator.manual_seed(int.from_bytes(key, "little")))
    return -waits.clamp_min(torch.finfo(torch.float32).tiny).log()
