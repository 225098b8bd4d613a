"""Other trainers' configs, as Plimsoll's. Start at `convert.py`."""
