"""vLLM's worker, with hal's model state."""

from typing import Any

import torch
from typing_extensions import override
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu_worker import Worker

import hal
from hal.engines.vllm import SETTING, enabled, gated_norm, state_layers  # noqa: F401 (to register)
from hal.engines.vllm.blocks import whole_pages
from hal.engines.vllm.model_state import HalModelState
from hal.engines.vllm.overrides import extends_vllm, replace_attribute
from hal.engines.vllm.refusals import check_model_state


@extends_vllm
class HalWorker(Worker):
    @override
    def load_model(self, **options: Any) -> None:
        """Only a model's class can choose its state in vLLM, so the worker exchanges it."""
        if not enabled():
            raise hal.HalError(f"{SETTING}=1 must be set for every worker, and this one lacks it")
        super().load_model(**options)
        runner = self.model_runner
        with set_current_vllm_config(self.vllm_config):
            state = HalModelState(self.vllm_config, runner.model, runner.encoder_cache, self.device)
        check_model_state(runner.model_state)
        replace_attribute(runner, "model_state", state)

    @override
    def determine_available_memory(self) -> int:
        """To measure its graphs vLLM may bind a small cache, which it then counts as free."""
        available: int = super().determine_available_memory()
        state = self.model_runner.model_state
        if any(state.runtime.caches.values()):
            state.release_caches()
            torch.accelerator.empty_cache()
        return available

    @override
    def compile_or_warm_up_model(self) -> Any:
        with self.model_runner.model_state.warming_up():
            return super().compile_or_warm_up_model()

    @override
    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.kv_cache_block_copies:  # vLLM keeps this list only to make them
            runner = self.model_runner
            replace_attribute(runner, "kv_caches", whole_pages(runner.kv_caches))
        output = super().execute_model(scheduler_output)
        # Not in `postprocess_state`, which a pipeline's first stages reach only steps later.
        self.model_runner.model_state.finish_step()
        return output
