"""One module for each study: its trials and its report."""
