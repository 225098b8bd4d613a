"""The client of the Hugging Face Hub: retries, its limit on commits, and uploads that are verified."""
