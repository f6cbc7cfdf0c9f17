"""The process groups that a parameter can name."""

from enum import IntEnum

from megac import mpu
from megac.distributed.comm import ProcessGroup


class GroupName(IntEnum):
    TENSOR = 0
    DATA_WITH_CONTEXT = 1


def get_group(name: GroupName) -> ProcessGroup:
    return mpu.get_tensor_model_parallel_group() if name == GroupName.TENSOR else mpu.get_data_parallel_group()
