"""An attempt's folders, and the records that the agent keeps in them."""
