"""A simulated week at a small web shop, with a stand-in provider. It needs no key and no network."""
