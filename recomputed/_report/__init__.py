"""What a step did, as numbers, a table and a picture."""
