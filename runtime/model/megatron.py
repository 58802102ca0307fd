"""megatron-core's tensor-parallel linear layers. It is slow to import, so only tp > 1 does."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from runtime.network import Group

with warnings.catch_warnings(action="ignore"):  # About extras that these layers do not use.
    from megatron.core.model_parallel_config import ModelParallelConfig
    from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear

# One connection would keep reallocation from overlapping compute.
warnings.filterwarnings("ignore", ".*CUDA_DEVICE_MAX_CONNECTIONS.*")


def parallel_linear(weight: Tensor, tp: Group, *, by_input: bool) -> Callable[[Tensor], Tensor]:
    """The layers assume even splits, so each part claims `tp` times its own size."""
    outputs, inputs = weight.shape
    config = ModelParallelConfig(
        tensor_model_parallel_size=tp.size,
        use_cpu_initialization=True,
        perform_initialization=False,
        params_dtype=weight.dtype,
    )
    shared = {"config": config, "init_method": None, "bias": False, "tp_group": tp.handle}
    with torch.device("meta"):
        if by_input:
            layer = RowParallelLinear(
                inputs * tp.size, outputs, input_is_parallel=True, skip_bias_add=False, **shared
            )
        else:
            layer = ColumnParallelLinear(inputs, outputs * tp.size, **shared)
    del layer.weight
    layer.weight = weight
    return lambda x: layer(x)[0]
