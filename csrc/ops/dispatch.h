/* Expert parallelism's all-to-alls: each token goes to the ranks that hold its experts, and their results come back. */
#pragma once
#include "csrc/comm/group.h"

/* The rows that this rank sends are sorted by their destination, and then by their token. */
typedef struct {
    const mg_group *group;
    mg_tensor *rows;   /* int32 [tokens, ranks]: the row in which a token goes to a rank, or -1 */
    mg_tensor *tokens; /* int32 [tokens * ranks]: the token of each row. The entries past the last row are spare */
    mg_tensor *counts; /* int64 [2, ranks], on the host: the rows sent to each rank, and those received from each */
} mg_dispatch_plan;

/* Fills the plan's `rows` and `tokens`. destinations[t, r] is r if token t goes to rank r, and otherwise -1. Returns
 * int32 [ranks + 1], on the device: the first row of each rank, and the number of rows. */
mg_tensor *mg_sort_by_rank(mg_tensor *destinations, mg_dispatch_plan *plan);
/* Sends the rows of x [tokens, cols], and returns those received, in the order of their ranks. */
mg_tensor *mg_dispatch(mg_tensor *x, const mg_dispatch_plan *plan);
/* Sends each received row's result back. A token adds up its results in fp32, in the order of the ranks. */
mg_tensor *mg_combine(mg_tensor *y, const mg_dispatch_plan *plan);
