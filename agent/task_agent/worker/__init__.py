"""The process that takes attempts through their phases, one for each GPU group."""
