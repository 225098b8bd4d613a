"""`plimsoll eval`. Start reading at runner.py."""
