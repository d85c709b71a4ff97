"""vLLM's V1 model runner, planning one hal step for each forward pass."""

from typing import Any

import numpy as np
from vllm.logger import init_logger
from vllm.v1.worker.gpu_model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.mamba_utils import MambaBuffers, MambaCopyBuffers, get_mamba_groups

import hal
from hal.engines.vllm import SETTING, enabled
from hal.engines.vllm.backend import Backend, Capturable, Planned
from hal.engines.vllm.mixers import Mixers
from hal.engines.vllm.tables import Tables

logger = init_logger("vllm.hal")


class HalRunner(GPUModelRunner):
    runtime: hal.Runtime
    _mamba_bufs: Any

    def load_model(self, load_dummy_weights: bool = False) -> None:
        if not enabled():
            raise hal.HalError(f"{SETTING}=1 must be set for every worker, and this one lacks it")
        super().load_model(load_dummy_weights)
        self.mixers = Mixers(self.vllm_config, self.device)

    def profile_run(self, *arguments: Any, **options: Any) -> None:
        """Hold a workspace while vLLM measures how much memory is left for the caches."""
        if not hasattr(self, "runtime"):
            self.runtime = self.mixers.open([])
        super().profile_run(*arguments, **options)

    def initialize_kv_cache(
        self, kv_cache_config: Any, is_profiling: bool = False, **options: Any
    ) -> None:
        groups = kv_cache_config.kv_cache_groups
        self._close()
        self.tables = Tables(groups, self.mixers.layers, self.vllm_config)
        self.runtime = self.mixers.open(groups)
        super().initialize_kv_cache(kv_cache_config, is_profiling, **options)
        self.runtime.bind(self.mixers.caches())
        if not is_profiling:
            logger.info("hal runs the sequence mixers.\n%s", self.runtime.explain())

    def check_layers(self) -> None:
        """Run the model on padding, so that a tensor which hal refuses stops the start."""
        self._dummy_run(1, force_attention=True, skip_eplb=True, is_profile=True)

    def _close(self) -> None:
        self.__dict__.pop("runtime", None)

    def _cleanup_profiling_kv_cache(self) -> None:
        self._close()
        super()._cleanup_profiling_kv_cache()

    def _check_and_update_cudagraph_mode(
        self, attention_backends: list[Any], *arguments: Any, **options: Any
    ) -> None:
        capturable = self.runtime.can_capture(self._bucket(1, 1))
        backends = [{Capturable if capturable else Backend} for _ in attention_backends]
        super()._check_and_update_cudagraph_mode(backends, *arguments, **options)

    def _bucket(self, rows: int, tokens: int) -> hal.Bucket:
        """vLLM captures whole graphs only for decode and verify."""
        return hal.Bucket(rows, tokens, min(self.uniform_decode_query_len, self.max_num_tokens))

    def _prepare_inputs(self, scheduler_output: Any, num_scheduled_tokens: Any) -> Any:
        prepared = super()._prepare_inputs(scheduler_output, num_scheduled_tokens)
        new, verifying = num_scheduled_tokens, prepared[1]
        drafts = np.array(verifying.num_draft_tokens) if verifying else np.zeros_like(new)
        self._scheduled = new, drafts
        return prepared

    def _build_attention_metadata(self, **batch: Any) -> tuple[dict[str, Planned], Any]:
        layers, for_drafter = super()._build_attention_metadata(**batch)
        tokens, bucket = batch["num_tokens"], None
        if padded := batch.get("num_tokens_padded"):  # for a graph, to capture or to replay
            rows = batch.get("num_reqs_padded") or batch["num_reqs"]
            tokens, bucket = padded, self._bucket(rows, padded)
        if batch.get("num_scheduled_tokens") is None:  # a dummy run, whose rows own no blocks
            described = hal.Batch([0], [0])
        else:
            new, drafts = self._scheduled
            past = self.input_batch.num_computed_tokens_cpu[: len(new)]
            described = self.tables.batch(self.input_batch.block_table, past, new, drafts)
        planned = Planned(self.runtime.plan(described, bucket=bucket), tokens)
        return dict.fromkeys(layers, planned), for_drafter

    def _model_forward(self, **inputs: Any) -> Any:
        output = super()._model_forward(**inputs)
        self.tables.finish(self.device)
        return output

    # vLLM counts accepted drafts, moves states between blocks and clears fresh pages. hal needs
    # none of that: a row states its `past` and its source, and unwritten memory is never trusted.

    def _update_states_after_model_execute(self, *arguments: Any) -> None:
        pass

    def _get_mamba_state_copy_funcs(self) -> dict[Any, Any]:
        return {}

    def _get_mamba_bufs(self) -> Any:
        if self._mamba_bufs is None:
            spec = next(iter(get_mamba_groups(self.kv_cache_config)))
            no_groups = MambaCopyBuffers(None, None, None, [], spec)
            self._mamba_bufs = MambaBuffers(no_groups, None)
        return self._mamba_bufs

    def _init_kv_zero_meta(self) -> None:
        pass

    def _zero_block_ids(self, block_ids: list[int]) -> None:
        pass


class HalWorker(Worker):
    def compile_or_warm_up_model(self) -> Any:
        self.model_runner.check_layers()
        return super().compile_or_warm_up_model()


class GpuWorker(HalWorker):
    def _make_model_runner(self) -> HalRunner:
        return HalRunner(self.vllm_config, self.device)
