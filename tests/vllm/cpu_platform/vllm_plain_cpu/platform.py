import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from vllm_plain_cpu.operators import OPERATORS

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


class PlainCpu(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        for name, operator in OPERATORS.items():
            setattr(torch.ops._C, name, operator)

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # on x86, vLLM 0.35 insists on Triton

    @classmethod
    def device_id_to_physical_device_id(cls, device_id):
        return 0  # all ranks share one NUMA node

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm_plain_cpu.attention.Backend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """Keep vLLM's default, which its CPU platform raises to 128."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM's CPU platform rules out async scheduling and adds processes. A GPU does neither."""
        overlapped = vllm_config.scheduler_config.async_scheduling
        executor = vllm_config.parallel_config.distributed_executor_backend
        start_method = os.environ.get(START_METHOD, "spawn")
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = overlapped
        vllm_config.parallel_config.distributed_executor_backend = executor
        os.environ[START_METHOD] = start_method
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        vllm_config.compilation_config.custom_ops = ["none"]  # each layer's PyTorch form
