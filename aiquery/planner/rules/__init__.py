"""The rewrites, one a file. `rewrite.RULES` has their order, and says what a rule may do."""
