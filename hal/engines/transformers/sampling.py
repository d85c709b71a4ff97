"""Draw tokens as transformers does, so that a seed gives one result however the work is batched.

Each draw has a generator of its own, seeded by the seed, the prompt's index and the token's
position. Verifying a draft is then a comparison with the token that would have been drawn anyway,
so speculation changes no output.
"""

import hashlib

import torch
from torch import Tensor

NO_TOKEN = -1  # Drawn where the scores ban every token.


def choose(scores: Tensor, *, places: list[tuple[int, int]], seed: int | None) -> Tensor:
    """A token for each row of finite or -inf scores: the likeliest, or with a seed a sample.

    `places` has each row's (prompt index, position).
    """
    if seed is None:
        return scores.argmax(dim=-1)
    generator, drawn = torch.Generator(scores.device), []
    for row, (prompt, position) in zip(scores.softmax(dim=-1), places, strict=True):
        key = hashlib.blake2b(f"{seed} {prompt} {position}".encode(), digest_size=7).digest()
        generator.manual_seed(int.from_bytes(key, "little"))
        drawn.append(torch.multinomial(row, 1, generator=generator))
    return torch.cat(drawn)
