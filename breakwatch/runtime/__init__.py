"""Takes exchanges to the store: from a running host through its sidecar, or from a recording.

Its interface is `api` and `intake`, which need the standard library only, and `pipeline`, `importer` and `feed`.
"""
