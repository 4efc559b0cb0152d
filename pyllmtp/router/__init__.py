"""Several models on one port. Each runs in a `pyllmtp serve` process of its own."""
