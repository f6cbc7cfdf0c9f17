"""Starting a node's ranks, and ending them all when one fails."""
