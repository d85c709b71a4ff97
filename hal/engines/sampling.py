"""Choose tokens so that a seed gives one result, however the work is batched.

A token is the argmax of its log-probability over the temperature plus Gumbel noise, and the noise
depends only on the seed, the prompt's index and the token's position. Verifying a draft is then a
comparison with the token that would have been drawn anyway, so speculation changes no output.
"""

import hashlib
import math

import torch
from torch import Tensor

from hal import HalError


def sample(
    logits: Tensor, places: list[tuple[int, int]], temperature: float, seed: int
) -> list[tuple[int, float]]:
    """Return a token and its log-probability for each row of logits [N, vocabulary].

    `places` gives each row's (prompt index, position).
    """
    logprobs = scores = logits.float().log_softmax(dim=-1)
    if temperature > 0:
        waits = torch.empty_like(logprobs)
        generator = torch.Generator(logits.device)
        for row, (prompt, position) in zip(waits, places, strict=True):
            key = hashlib.blake2b(f"{seed} {prompt} {position}".encode(), digest_size=7).digest()
            row.exponential_(generator=generator.manual_seed(int.from_bytes(key, "little")))
        gumbel = -waits.clamp_min(torch.finfo(torch.float32).tiny).log()
        # Both weights are at most 1, so that no temperature overflows.
        scores = logprobs * min(1 / temperature, 1.0) + gumbel * min(temperature, 1.0)
    tokens = scores.argmax(dim=-1)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    for logprob, (prompt, position) in zip(chosen, places, strict=True):
        if not math.isfinite(logprob):
            raise HalError(
                f"prompt {prompt + 1}: the model's logits for position {position} are not finite; "
                "the weights are damaged, or need a dtype of wider range"
            )
    return list(zip(tokens.tolist(), chosen, strict=True))
