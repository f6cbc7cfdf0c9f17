/* The LM head's loss where some labels are MG_IGNORED_LABEL. */
#pragma once

#include "fused.h"

enum { MG_IGNORED_LABEL = -100 };

/* As mg_lm_head_loss, for labels that are not yet checked against the `size` of the whole vocabulary. A row with an
 * ignored label gets no logits, a loss of 0 and no gradient. */
mg_tensor *mg_lm_head_loss_of_targets(mg_tensor *x, mg_lm_head head, mg_tensor *labels, int64_t size,
                                      mg_vocab_range vocab);
