"""`plimsoll eval`. Start reading at job.py."""
