"""What can be known of a bundle before a job runs: whether it will hit, and what it is for."""
