"""clearml-agent's configuration and command line, translated into ordinary queue settings."""
