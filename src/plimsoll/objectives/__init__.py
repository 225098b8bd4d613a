"""What a run minimises. An objective is the same under any cut of a step."""
