"""The logs of gateways, of recording proxies and of agent harnesses."""
