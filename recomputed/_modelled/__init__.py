"""A model of an H100, on which real model code and the real scheduler run at full size, with no data."""
