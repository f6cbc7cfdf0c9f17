/* Attention with rotary positions: one op, so that its backward kernel can rotate the gradients as it writes them. */
#pragma once
#include "fused.h"

/* mg_attention of mg_apply_rotary. `rotary` may be NULL. */
mg_tensor *mg_rotary_attention(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch,
                               mg_dropout_state dropout);

/* The kernel call that rotates the queries and keys of qkv by one row of `positions`. */
mg_rotary_args mg_rotary_args_of(const mg_tensor *qkv, mg_head_layout heads, const mg_tensor *table,
                                 const mg_tensor *positions, int axis, bool interleaved);
