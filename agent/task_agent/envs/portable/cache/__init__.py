"""Seal, verify and repair what tasks share. The agent uses these modules too."""
