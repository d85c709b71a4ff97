"""vLLM in several processes: parallel workers, and the server."""

import asyncio
import ipaddress
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import openai
import psutil
import pytest
import torch
from engines import NGRAM, TOLERANCE, difference, started
from tiny_models import random_prompts

SHARDED = {
    "tensor_parallel_size": 2,
    "decode_context_parallel_size": 2,
    "enable_prefix_caching": True,
}


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # each worker would compile bits of a sampler


def assert_listens_only_on_loopback():
    ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for process in ours for each in process.net_connections("tcp")]
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)


def test_a_hybrid_with_tensor_parallelism(checkpoint, capfd):
    options = {"enable_prefix_caching": True, "speculative_config": NGRAM}
    with started(checkpoint("granitemoehybrid"), tensor_parallel_size=2, **options) as engine:
        assert_listens_only_on_loopback()
        prompts = random_prompts(5, 130, 1, 33)
        engine.check(prompts, 25)
        assert engine.check(prompts[1:2], 9)[0].num_cached_tokens
        engine.assert_drafts_were_accepted_and_rejected()
    logged = capfd.readouterr()
    halves = re.findall(r"Worker_TP(\d).*Mamba2\(heads=2,", logged.out + logged.err)
    assert sorted(halves) == ["0", "1"]


def test_a_hybrid_with_pipeline_parallelism(checkpoint):
    """One stage has only a state layer, and the other only attention."""
    options = {"enable_prefix_caching": True, "pipeline_parallel_size": 2}
    with started(checkpoint("qwen3_next"), **options) as engine:
        prompts = random_prompts(5, 200, 1, 33)
        engine.check(prompts, 12)
        assert engine.check(prompts[1:2], 9)[0].num_cached_tokens


def tokens_stored_by_each_rank(engine, prompt):
    """Of one prompt, in the first paged layer of caches that held only NaN."""

    def poison(worker):
        for cache in worker.model_runner.kv_caches:
            torch.empty(0, dtype=torch.uint8).set_(cache.untyped_storage()).fill_(255)

    def count(worker):
        cache = next(iter(worker.model_runner.model_state.runtime.caches.values()))
        return int(cache["latent"].isfinite().all(-1).sum())

    engine.llm.collective_rpc(poison)
    engine.check([prompt], 1)
    return engine.llm.collective_rpc(count)


def test_mla_with_decode_context_parallelism(checkpoint):
    """The model drafts for itself, so a fault in the drafter's shards would cost drafts."""
    model = checkpoint("deepseek_v2")
    drafting = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 2}
    options = {"speculative_config": drafting, "cp_kv_cache_interleave_size": 4}
    with started(model, block_size=16, **SHARDED, **options) as engine:
        assert_listens_only_on_loopback()
        prompts = random_prompts(51, 1)  # rank 1 holds nothing of the second at first
        assert tokens_stored_by_each_rank(engine, prompts[0]) == [27, 24]
        assert engine.check(prompts, 7)[0].num_cached_tokens == 32
        drafted = engine.metric("spec_decode_num_draft_tokens")
        assert engine.metric("spec_decode_num_accepted_tokens") == drafted >= 8


def test_a_hybrid_with_decode_context_parallelism(checkpoint):
    options = {"speculative_config": NGRAM, "dcp_comm_backend": "a2a"}
    with started(checkpoint("nemotron_h-one-key-head"), **SHARDED, **options) as engine:
        prompts = random_prompts(5, 135, 1)
        engine.check(prompts, 16)
        assert engine.check(prompts[1:2], 5)[0].num_cached_tokens
        engine.assert_drafts_were_accepted_and_rejected()


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()


@contextmanager
def serving(model, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *options]
    command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=tiny"]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 500
    try:
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            try:
                fetch(f"{url}/health")
                break
            except URLError:
                time.sleep(0.5)
        yield url
    finally:
        family = (
            psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
        )
        server.terminate()
        for left in psutil.wait_procs(family, timeout=30)[1]:
            left.kill()
        server.kill()
        server.wait()


async def complete(client, prompt, count, cancel_after=None):
    """(text, log-probabilities) as far as the answer was read."""
    stream = await client.completions.create(
        model="tiny",
        prompt=prompt,
        max_tokens=count,
        temperature=0,
        logprobs=16,
        stream=True,
        extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True},
    )
    text, tops = list(prompt), []
    async with stream:
        async for chunk in stream:
            found = chunk.choices[0].logprobs
            text += [int(token.removeprefix("token_id:")) for token in found.tokens]
            for top in found.top_logprobs:
                tops.append({int(key.removeprefix("token_id:")): p for key, p in top.items()})
            if cancel_after and len(tops) >= cancel_after:
                break
    return text, tops


async def ask(url, requests):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", http_client=direct) as client:
        return await asyncio.gather(*(complete(client, *request) for request in requests))


def metric(url, pattern):
    return sum(map(float, re.findall(rf"^vllm:{pattern} (\S+)$", fetch(f"{url}/metrics"), re.M)))


def test_the_server_answers_the_openai_client(checkpoint, tmp_path):
    model, log = checkpoint("granitemoehybrid"), tmp_path / "log"
    stem, *tails = random_prompts(70, *range(1, 49, 3))
    prompts = [stem * (index % 2) + tail for index, tail in enumerate(tails)]
    # Every third asks for a long answer, and hangs up after a few tokens.
    requests = [(p, 24) if i % 3 else (p, 200, 3 + i) for i, p in enumerate(prompts)]
    assert len(requests) == 16
    options = "--dtype=float32", "--enforce-eager", "--skip-tokenizer-init", "--max-num-seqs=16"
    options += "--max-num-batched-tokens=128", "--prefix-match-unit=16"
    with serving(model, log, *options) as url:
        assert_listens_only_on_loopback()
        answers = asyncio.run(ask(url, requests))
        answers += asyncio.run(ask(url, [(prompt, 8) for prompt in prompts]))  # in reused blocks
        assert metric(url, r'request_success_total\{.*finished_reason="length".*\}') == 10 + 16
        assert metric(url, r"num_requests_running\{.*\}") == 0
        assert metric(url, r"prefix_cache_hits_total\{.*\}")
    assert "hal runs the sequence mixers" in log.read_text()
    expected = [request[-1] for request in requests] + [8] * 16
    assert all(count <= len(tops) < 200 for count, (_, tops) in zip(expected, answers))
    worst = max(difference(model, text, tops) for text, tops in answers)
    print(f"worst difference {worst:.1e} of {TOLERANCE:.0e}")
    assert worst <= TOLERANCE
