"""One short program for each tool. Run them from the repository's root, with `python -m`."""
