"""What `make site` adds to Sphinx. `docs/conf.py` has the settings."""
