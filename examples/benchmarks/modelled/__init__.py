"""Full-size training steps on the modelled H100 that `python -m recomputed forecast` uses."""
