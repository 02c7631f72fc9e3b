"""Configuration files, read into typed settings."""
