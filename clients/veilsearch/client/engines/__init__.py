"""How a collection's operations run. `base.py` is the interface, and each folder an engine."""
