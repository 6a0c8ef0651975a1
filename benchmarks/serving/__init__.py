"""Serves random models through an installed vLLM, for benchmarks/vllm_block.py and the tests of the plug-in."""
