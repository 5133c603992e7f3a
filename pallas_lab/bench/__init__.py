"""The benchmark: its command, its cases and its figures."""

from pallas_lab.bench.command import main

__all__ = ["main"]
