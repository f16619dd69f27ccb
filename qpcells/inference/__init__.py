"""From regions to cells: planning, running the network, and merging with what is there."""
