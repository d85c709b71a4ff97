"""A vLLM engine in this process, watched from hal's side, and its check against a dense forward."""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import checkpoints
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import hal
from hal.conformance.cases.stalls import waits_forbidden

TOLERANCE = 1e-4
TOP = 16  # all of a tiny vocabulary
MIXERS = "attention latent_attention causal_conv mamba2 linear_attention gated_delta"
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "trust_remote_code": True,  # the tiny Bailing's configuration class
    "enable_prefix_caching": False,
    "max_model_len": checkpoints.CONTEXT,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": 1 << 23,
    "disable_log_stats": False,
}


class Engine:
    def __init__(self, model, tolerance):
        self.model, self.tolerance = model, tolerance
        self.forget()

    def forget(self):
        self._planned = []  # past, new and drafts, which a step must not read from the device
        self.snapshots = []  # their positions
        self.calls = Counter()  # by mixer

    def watch(self, stack):
        def plan(runtime, batch, original=hal.Runtime.plan, **options):
            if isinstance(batch.pages, dict):
                drafts = [0] * len(batch.new) if batch.drafts is None else batch.drafts
                past = batch.past.clone() if torch.is_tensor(batch.past) else batch.past
                self._planned.append((past, batch.new, drafts))
                self.snapshots += [x[1] for saved in batch.snapshots.values() for x in saved]
            with _waits_forbidden():
                return original(runtime, batch, **options)

        def counted(name):
            original = getattr(hal.Step, name)

            def call(*arguments, **options):
                self.calls[name] += 1
                with _waits_forbidden():
                    return original(*arguments, **options)

            return call

        stack.enter_context(patch.object(hal.Runtime, "plan", plan))
        for name in MIXERS.split():
            stack.enter_context(patch.object(hal.Step, name, counted(name)))

    @property
    def runner(self):
        return self.llm.llm_engine.model_executor.driver_worker.worker.model_runner

    @property
    def runtime(self):
        return self.runner.model_state.runtime

    @property
    def batches(self):
        """Of (past, new, drafts): the steps that hal planned, less a drafter's."""
        return [[tuple(map(int, row)) for row in zip(*step)] for step in self._planned]

    @property
    def block_size(self):
        return self.runner.cache_config.block_size

    @property
    def rows(self):
        return [row for batch in self.batches for row in batch]

    def storages(self):
        """What vLLM allocated for its caches."""
        return [cache.untyped_storage() for cache in self.runner.kv_caches]

    def poison_caches(self):
        """With NaN in every float type."""
        for storage in self.storages():
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).fill_(255)

    @contextmanager
    def with_blocks(self, count):
        """Leave the scheduler only so many blocks for each cache group."""
        pool = self.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        left = count * len(self.runner.kv_cache_config.kv_cache_groups)
        taken = pool.get_new_blocks(pool.get_num_free_blocks() - left)
        yield
        pool.free_blocks(taken)

    def generate(self, prompts, tokens, **options):
        """`tokens` is a count, or one for each prompt."""
        counts = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
        options = {"temperature": 0, "logprobs": TOP, "ignore_eos": True, **options}
        sampling = [SamplingParams(max_tokens=n, detokenize=False, **options) for n in counts]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self.llm.generate(inputs, sampling, use_tqdm=False)
        assert [len(each.outputs[0].token_ids) for each in outputs] == counts
        return outputs

    def check(self, prompts, tokens, **options):
        outputs = self.generate(prompts, tokens, **options)
        worst = max(error(self.model, each) for each in outputs)
        print(f"worst difference {worst:.1e} of {self.tolerance:.0e}")  # Shown by pytest -rP.
        assert worst <= self.tolerance
        return outputs

    def drafting(self, text, right):
        """For one request: the first `right` n-gram drafts of each step follow `text`."""

        runner, count = self.runner, self.runner.num_speculative_steps

        def propose(batch, *others, **named):
            known = int(runner.req_states.total_len.gpu[batch.idx_mapping])
            truth = [*text, *[0] * 2 * count][known:][:count]
            drafts = [token ^ (index >= right) for index, token in enumerate(truth)]
            return torch.tensor([drafts], device=runner.device)

        return patch.object(runner.speculator, "propose", propose)

    @contextmanager
    def recording_drafts(self):
        """Gives a list of each step's drafts, by row."""
        original, proposed = self.runner.speculator.propose, []

        def propose(*arguments, **options):
            drafts = original(*arguments, **options)
            proposed.append(drafts.tolist())
            return drafts

        with patch.object(self.runner.speculator, "propose", propose):
            yield proposed

    def metric(self, name):
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{name}")

    def assert_drafts_were_accepted_and_rejected(self):
        accepted = self.metric("spec_decode_num_accepted_tokens")
        drafted = self.metric("spec_decode_num_draft_tokens")
        print(f"{accepted} of {drafted} drafts accepted")
        assert 0 < accepted < drafted

    def assert_batches_were_mixed_and_chunked(self):
        assert any(past and new > 1 + drafts for past, new, drafts in self.rows)
        kinds = [{new == 1 + drafts for _, new, drafts in batch} for batch in self.batches]
        assert {True, False} in kinds

    def assert_caches_are_vllms(self):
        parts = [part for cache in self.runtime.caches.values() for part in cache.values()]
        used = {part.untyped_storage().data_ptr() for part in parts}
        assert used == {storage.data_ptr() for storage in self.storages()}


def _waits_forbidden():
    return waits_forbidden() if torch.cuda.device_count() else nullcontext()


def error(model, output):
    """The largest difference of any log-probability that vLLM reported for a request."""
    answer = output.outputs[0]
    reported = [*(output.prompt_logprobs or [None])[1:], *answer.logprobs]
    assert len(reported) >= len(answer.token_ids)
    tops = [{token: each.logprob for token, each in top.items()} for top in reported]
    return difference(model, [*output.prompt_token_ids, *answer.token_ids], tops)


def difference(model, text, tops):
    """`tops` give the log-probabilities of some tokens, at each of the text's last positions."""
    expected = checkpoints.dense(model, text[:-1])[-len(tops) :]
    pairs = zip(expected, tops, strict=True)
    gaps = torch.cat([row[[*top]] - torch.tensor([*top.values()]) for row, top in pairs])
    return gaps.abs().nan_to_num(torch.inf).max().item()


def _inspecting_here():
    """Or vLLM would start a process to look at each model's class."""
    return patch("vllm.model_executor.models.registry._run_in_subprocess", lambda look: look())


@contextmanager
def started(model, tolerance=None, **options):
    engine = Engine(model, tolerance or TOLERANCE)
    with ExitStack() as stack:
        # These save a few seconds each: vLLM collects ten times, and compiles bits of its sampler.
        stack.enter_context(patch("gc.collect"))
        if options.get("enforce_eager", True):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(cleanup_dist_env_and_memory)
        engine.watch(stack)
        stack.enter_context(_inspecting_here())
        engine.llm = LLM(str(model), **DEFAULTS | options)
        stack.callback(engine.llm.llm_engine.engine_core.shutdown)
        engine.forget()
        yield engine
