"""The built-in backends. The agent loads them by name and never imports them."""
