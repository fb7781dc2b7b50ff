"""Plans that serve any graph. `capture.py` makes one, and `plan.py` is what users hold."""
