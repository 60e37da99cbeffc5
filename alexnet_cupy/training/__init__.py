"""The training loop, its schedule, and the run folder that lets it survive being stopped."""
