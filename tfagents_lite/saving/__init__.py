"""An agent as a Keras file, in every format that has been released."""
