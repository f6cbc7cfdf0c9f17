/* The attention kernels, for a batch that may be split among context-parallel ranks. */
#pragma once
#include "csrc/core/batch.h"

/* Runs the forward or the backward kernel. With an exchange, every rank of its group must call, even one without
 * tokens: `args` then has this rank's q, k and v, `ranges` and `host_ranges` are those of the split batch, and the
 * log-sum-exp is stored in an order that only this function reads. */
int mg_run_attention(const mg_attention_args *args, bool backward, const mg_key_exchange *exchange,
                     const mg_tensor *ranges, const mg_tensor *host_ranges);
