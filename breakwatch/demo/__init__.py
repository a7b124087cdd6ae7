"""A scripted coding agent and a stand-in provider, which together need no key and no network."""
