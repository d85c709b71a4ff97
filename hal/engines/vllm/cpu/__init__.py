"""What a CPU needs in order to run vLLM's CUDA wheel. None of it is a sequence mixer."""
