"""Token files, the datasets over them, and the order in which training reads those."""
