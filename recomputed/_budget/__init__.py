"""What a step may use, and what the process is using."""
