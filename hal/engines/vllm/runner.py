"""vLLM's V1 model runner, planning one hal step for each forward pass."""

import os
from typing import Any

import numpy as np
from vllm.logger import init_logger
from vllm.v1.spec_decode.draft_model import DraftModelProposer
from vllm.v1.spec_decode.eagle import EagleProposer
from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu_model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

import hal
from hal.engines.vllm import SETTING, enabled
from hal.engines.vllm.backend import Backend, Capturable, Planned
from hal.engines.vllm.mixers import DRAFTER, Mixers
from hal.engines.vllm.refusals import refusal
from hal.engines.vllm.tables import Tables, drafter_batch

logger = init_logger("vllm.hal")
# It would move states between blocks before each step, and the runner has no hook for it.
mamba_utils.preprocess_mamba = lambda *arguments, **options: None


class HalRunner(GPUModelRunner):
    runtime: hal.Runtime

    def load_model(self, load_dummy_weights: bool = False) -> None:
        if not enabled():
            raise hal.HalError(f"{SETTING}=1 must be set for every worker, and this one lacks it")
        drafter: Any = getattr(self, "drafter", None)
        if has_layers := isinstance(drafter, SpecDecodeBaseProposer):
            if type(drafter) not in (EagleProposer, DraftModelProposer):
                raise refusal(f"speculation by {type(drafter).__name__}")
            drafter.build_per_group_and_layer_attn_metadata = self._plan_drafter
        super().load_model(load_dummy_weights)
        # With asynchronous scheduling, only the device knows how many drafts were accepted. vLLM
        # waits for that count itself where states move between blocks.
        moving = self.cache_config.mamba_cache_mode == "align"
        self._past_on_device = self.use_async_spec_decode and not moving
        self.mixers = Mixers(self.vllm_config, self.device, has_layers or self._past_on_device)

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
        # vLLM chooses its graphs before it allocates, and `bind` may change a kernel.
        whole = self.compilation_config.cudagraph_mode.has_full_cudagraphs()
        if whole and not self.runtime.can_capture(self._bucket(1, 1)):
            raise refusal("whole graphs on these caches: set cudagraph_mode to PIECEWISE")
        if not is_profiling:
            logger.info("hal runs the sequence mixers.\n%s", self.runtime.explain())

    def check_layers(self) -> None:
        """Run the model on padding, so that a tensor which hal refuses stops the start."""
        tokens = min(16, self.max_num_tokens)  # with 1, a first compilation would fix that size
        self._dummy_run(tokens, force_attention=True, skip_eplb=True, is_profile=True)

    def _close(self) -> None:
        self.__dict__.pop("runtime", None)

    def _cleanup_profiling_kv_cache(self) -> None:
        self._close()
        super()._cleanup_profiling_kv_cache()

    def _check_and_update_cudagraph_mode(
        self, attention_backends: list[Any], *arguments: Any, **options: Any
    ) -> None:
        # HAL_CHECK follows each slot on the host, and would not see vLLM replay a graph.
        checking = os.environ.get("HAL_CHECK", "") not in ("", "0")
        self._capturable = not checking and self.runtime.can_capture(self._bucket(1, 1))
        backends = [{Capturable if self._capturable else Backend} for _ in attention_backends]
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
        if for_drafter is not None and isinstance(self.drafter, DraftModelProposer):
            # vLLM gives it the first group's table, and it would write over that group's blocks.
            own = self.input_batch.block_table[self.drafter.kv_cache_gid]
            for_drafter.block_table_tensor = own.get_device_tensor(batch["num_reqs"])
        dummy = batch.get("num_scheduled_tokens") is None  # its rows own no blocks
        padded = batch.get("num_tokens_padded")  # for a graph, to capture or to replay
        tokens, bucket = padded or batch["num_tokens"], None
        short = batch["max_query_len"] <= self.uniform_decode_query_len
        if padded or (dummy and short and self._capturable):  # a warm-up makes a graph's launches
            bucket = self._bucket(batch.get("num_reqs_padded") or batch["num_reqs"], tokens)
        described = hal.Batch([0], [0]) if dummy else self._batch()
        step = self.runtime.plan(described, bucket=bucket, groups=self.tables.groups)
        return dict.fromkeys(layers, Planned(step, tokens)), for_drafter

    def _batch(self) -> hal.Batch:
        (new, drafts), tables = self._scheduled, self.input_batch.block_table
        past = self.input_batch.num_computed_tokens_cpu[: len(new)]
        if not self._past_on_device:
            return self.tables.on_host(tables, past, new, drafts)
        exact = self.num_computed_tokens[: len(new)]
        return self.tables.on_device(tables, exact, int(past.max()), new, drafts)

    def _plan_drafter(self, common: Any, draft_index: int = 0) -> tuple[list[Any], dict[str, Any]]:
        step = self.runtime.plan(drafter_batch(common), groups=[DRAFTER])
        return [], dict.fromkeys(self.mixers.layers, Planned(step, common.num_actual_tokens))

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
        return mamba_utils.MambaBuffers(None, None)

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
