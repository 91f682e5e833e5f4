"""Plans queries around their calls, for `ai.sql`, `ai.explain` and `ai.estimate`. See docs/planner.md.

The ways in are `running.result`, `planning.plan` and `estimate.rehearsal.estimated`. Import them on first use:
sqlglot is slow to load, and `register` does not need it.
"""
