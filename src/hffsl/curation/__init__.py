"""Changes to a catalog: the inbox, edits of data/ that can be undone, and decisions on findings."""
