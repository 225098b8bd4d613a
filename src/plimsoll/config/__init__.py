"""Settings: one schema behind the flags, the config files and the reference page."""
