"""`start_from`: an agent begins with a rule that works, and leaves it as far as the returns allow."""
