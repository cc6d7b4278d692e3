# The comments in params.yaml that have changed since workspace format 2.
{}
