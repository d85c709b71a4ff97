"""The `ascend` driver, on the real torch_npu wheel with CPU arithmetic behind its operators."""
