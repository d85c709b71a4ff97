"""An engine on hal.Pool: continuous batching, chunked prefill, prefix caching and speculation."""

from collections.abc import Callable

import torch

import hal

Model = Callable[[hal.Step, list[int]], torch.Tensor]  # logits for each of a step's tokens


def guess(tokens: list[int], most: int) -> list[int]:
    """Drafts: what followed the last token when it last occurred."""
    at = next((i for i in reversed(range(len(tokens) - 1)) if tokens[i] == tokens[-1]), None)
    return [] if at is None else tokens[at + 1 : at + 1 + most]


def generate(pool: hal.Pool, model: Model, prompts: list[list[int]], new: int) -> list[list[int]]:
    """Each prompt with `new` more tokens, chosen greedily."""
    limits, texts = pool.runtime.limits, [list(prompt) for prompt in prompts]
    waiting, most = list(range(len(texts))), limits.rows
    running: dict[hal.Sequence, int] = {}  # to the number of its text, oldest first
    while waiting or running:
        try:
            while waiting and len(running) < most:
                sequence = pool.admit(texts[waiting[0]])  # starts after the cached prefix
                running[sequence] = waiting.pop(0)
            rows, room = [], limits.tokens
            for sequence, number in running.items():
                known = texts[number][sequence.length :][:room]
                left = len(prompts[number]) + new - len(texts[number])
                drafts = guess(texts[number], min(limits.drafts, room - len(known), left - 1))
                rows.append((sequence, known + drafts, len(drafts)))
                room -= len(known) + len(drafts)
            step = pool.plan(rows)
        except hal.OutOfCache:  # run fewer; the youngest waits, and its tokens stay cached
            if (most := min(most - 1, len(running))) < 1:
                raise
            if len(running) > most:
                sequence, number = running.popitem()
                pool.release(sequence)
                waiting.insert(0, number)
            continue
        best = iter(model(step, [t for _, tokens, _ in rows for t in tokens]).argmax(1).tolist())
        for sequence, tokens, count in rows:
            number, chosen = running[sequence], [next(best) for _ in tokens][-count - 1 :]
            if sequence.length < len(texts[number]):
                continue  # more of its prompt is to come
            guessed = tokens[len(tokens) - count :]
            right = next((i for i in range(count) if guessed[i] != chosen[i]), count)
            pool.withdraw(sequence, count - right)
            texts[number] += chosen[: right + 1]
            if len(texts[number]) == len(prompts[number]) + new:
                pool.release(sequence)
                del running[sequence]
                most = min(most + 1, limits.rows)
    return texts


if __name__ == "__main__":
    driver = hal.select()
    embed, head = torch.randn(2, 50, 2, 32, device=driver.device)  # a hybrid with random weights

    def model(step: hal.Step, tokens: list[int]) -> torch.Tensor:
        x = embed[tokens]
        x = x + step.linear_attention("linear", x, x, x, embed[0, :, 0].abs()) / 32
        return torch.einsum("thd,vhd->tv", x + step.attention("attention", x, x, x), head)

    layers = {"linear": hal.LinearAttention(2, 32, 32), "attention": hal.Attention(2, 2, 32)}
    limits = hal.Limits(rows=4, tokens=64, context=512, drafts=3)
    pool = hal.Pool(driver.open(layers, limits, dtype=torch.float32), memory="1MiB")
    chats = [[*range(40), user] for user in range(6)]
    for turn in (1, 2):
        chats = [[*chat, 7, 8, 9] for chat in generate(pool, model, chats, new=20)]
        print(f"turn {turn}: {pool.stats.hit_tokens} of {pool.stats.prompt_tokens} tokens hit")
