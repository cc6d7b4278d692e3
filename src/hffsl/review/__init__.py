"""`hffsl review`: the web app for the person who owns the catalog."""
