"""The programs of the peers that are Python packages. Each runs in a process of its own."""
