/* For a call that has no timeout of its own and holds the GIL, as MPI's start-up does. */
#pragma once

/* After `seconds`, prints the message and ends the process with status 1. It replaces the last deadline; 0 sets none.
 */
int mg_set_deadline(double seconds, const char *message);
