"""Takes exchanges to the store: from a running host through a queue and a thread, or from a recording.

Its interface is `api` and `intake`, which need the standard library only, and `pipeline` and `importer`.
"""
