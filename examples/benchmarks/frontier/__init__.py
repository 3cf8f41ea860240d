"""Step time against peak memory, for the scheduler and for torch's own ways of saving memory."""
