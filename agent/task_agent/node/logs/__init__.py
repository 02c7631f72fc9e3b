"""Reading and trimming attempts' logs, and masking secrets in every log."""
