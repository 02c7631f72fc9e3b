"""Reading attempts' logs, and keeping secrets out of every log."""
