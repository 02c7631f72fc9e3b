"""Fill a virtual environment from a plan, with uv or pip."""
