"""The job that draws a run: one self-contained HTML page."""
