"""What a job will need, found before it runs: the parts of `megac plan`."""
