"""The ways to run weights over state. `base.py` has the one step that all of them share."""
