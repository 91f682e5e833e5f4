"""`ai.estimate`: counts the calls that a statement would make."""
