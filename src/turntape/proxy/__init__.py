"""The recording LLM proxy.

`relay` forwards bytes, and `recorder` sends each finished exchange to the `worker` process. There,
`sanitize` removes credentials, `store.spool` writes it to disk, and `ingest` stores and parses it.
"""
