"""The client of the Hugging Face Hub. repo.py makes the requests, and upload.py is the one verified upload."""
