# Rendered Unicode characters, with the default settings.
