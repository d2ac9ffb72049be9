"""Reference implementations, problems and assertions that several test modules share."""
