"""Checks over stored turns and calls. See `docs/evals.md`."""

# The number of rows per query, which keeps `IN (...)` lists under the database's parameter limit.
BATCH_SIZE = 200
