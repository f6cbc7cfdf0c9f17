/* The flags through which the launcher learns that a rank is waiting or has timed out, and the startup deadline. */
#pragma once
#include "kernels/collectives.h"

/* Indexed by mg_comm_flag. They are private to the process until mg_share_comm_flags moves them into a file. */
extern volatile bool *mg_comm_flags;
int mg_share_comm_flags(const char *path);

/* A timeout for a call that has none of its own and holds the GIL, as MPI_Init does. After `seconds`, another thread
 * prints the message, sets MG_TIMED_OUT and ends the process. Each call replaces the last deadline; 0 cancels it. */
int mg_set_deadline(double seconds, const char *message);
