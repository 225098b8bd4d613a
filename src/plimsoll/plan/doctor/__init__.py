"""Diagnosing a run: `configs` and `logs` read the facts and the symptoms, and `diagnosis` puts them to the rules."""
