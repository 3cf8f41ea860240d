"""Says what will fit on a card, from a model's config alone."""
