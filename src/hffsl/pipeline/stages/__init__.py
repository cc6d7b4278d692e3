"""One module for each stage. Its `run` reads files, calls the library and writes files."""
