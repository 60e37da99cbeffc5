"""Past the paper's two GPUs: copies of the network, a process each, that share every batch."""
