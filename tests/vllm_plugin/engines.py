"""A vLLM engine in this process, watched from hal's side, and its check against a dense forward."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import checkpoints
import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import hal

TOLERANCE = 1e-4
TOP = 16  # all of a tiny vocabulary
MIXERS = ("attention", "latent_attention", "causal_conv", "mamba2", "linear_attention")
MIXERS += ("gated_delta",)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM["prompt_lookup_max"] = 3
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
    def __init__(self, model):
        self.model = model
        self.batches, self.buckets = [], []  # of every step that hal planned
        self.calls = Counter()  # by mixer

    def watch(self, stack):
        def plan(runtime, batch, original=hal.Runtime.plan, **options):
            self.runtime = runtime
            self.buckets.append(options.get("bucket"))
            if sum(batch.new):
                columns = batch.past, batch.new, batch.drafts
                self.batches.append([tuple(map(int, row)) for row in zip(*columns)])
            return original(runtime, batch, **options)

        def counted(name):
            def call(*arguments, original=getattr(hal.Step, name), **options):  # noqa: B008
                self.calls[name] += 1
                return original(*arguments, **options)

            return call

        stack.enter_context(patch.object(hal.Runtime, "plan", plan))
        for name in MIXERS:
            stack.enter_context(patch.object(hal.Step, name, counted(name)))

    @property
    def runner(self):
        return self.llm.llm_engine.model_executor.driver_worker.worker.model_runner

    @property
    def rows(self):
        """(past, new, drafts) of every row so far."""
        return [row for batch in self.batches for row in batch]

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
        print(f"worst difference {worst:.1e} of {TOLERANCE:.0e}")  # Shown by pytest -rP.
        assert worst <= TOLERANCE
        return outputs

    def metric(self, name):
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{name}")

    def assert_drafts_were_accepted_and_rejected(self):
        accepted = self.metric("spec_decode_num_accepted_tokens")
        drafted = self.metric("spec_decode_num_draft_tokens")
        print(f"{accepted} of {drafted} drafts accepted")
        assert 0 < accepted < drafted


def error(model, output):
    """The largest difference of any log-probability that vLLM reported for a request."""
    prompt, answer = output.prompt_token_ids, output.outputs[0]
    expected = checkpoints.dense(model, [*prompt, *answer.token_ids[:-1]])
    reported = [*(output.prompt_logprobs or [None])[1:], *answer.logprobs]
    assert len(reported) >= len(answer.token_ids)
    differences = [
        each.logprob - row[token]
        for row, top in zip(expected[-len(reported) :].tolist(), reported, strict=True)
        for token, each in top.items()
    ]
    return torch.tensor(differences).abs().nan_to_num(torch.inf).max().item()


def _import_model(architecture):
    """Or vLLM would start a process to look at the class."""
    if architecture:
        ModelRegistry.register_model(architecture, ModelRegistry._try_load_model_cls(architecture))


@contextmanager
def started(model, **options):
    engine = Engine(model)
    with ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        engine.watch(stack)
        _import_model(checkpoints.architecture(model))
        engine.llm = LLM(str(model), **DEFAULTS | options)
        stack.callback(engine.llm.llm_engine.engine_core.shutdown)
        engine.calls.clear()
        yield engine
