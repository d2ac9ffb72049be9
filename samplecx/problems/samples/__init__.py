"""Problems that consist of the user's own estimates, from a function or an array."""
