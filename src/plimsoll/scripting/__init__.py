"""What the Python interface adds to the commands: rows, callbacks, keywords, and the view in a notebook."""
