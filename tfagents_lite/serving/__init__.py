"""Export, the embedded server and its client."""
