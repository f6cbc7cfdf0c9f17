"""The element types of tensors. They are NumPy's own dtype objects."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

float32: DType = np.dtype(np.float32)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
int64: DType = np.dtype(np.int64)
int32: DType = np.dtype(np.int32)
bool_: DType = np.dtype(np.bool_)

FLOATS = {dtype.name: dtype for dtype in (float32, bfloat16, float16)}
