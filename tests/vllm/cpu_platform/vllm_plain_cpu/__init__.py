"""A vLLM platform for tests: the published CUDA wheel on a CPU, with no compiler and no Triton.

It supplies attention and the few C++ operators that the CPU worker calls, in plain PyTorch. The
engine, scheduler, worker, block tables, block copies, models and sampler are vLLM's own.
"""


def platform_name():
    return "vllm_plain_cpu.platform.PlainCpu"
