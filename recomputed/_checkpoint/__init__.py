"""Checkpoint regions, their handles, and the sessions that keep their results."""
