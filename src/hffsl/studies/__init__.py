"""Many runs of the stages, side by side: the papers' tables, and the choice of settings."""
