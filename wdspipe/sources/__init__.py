"""Other people's annotations as records. Subclass `Source` to add your own."""

from wdspipe.sources.base import Options, Record, Rejected, Source

__all__ = ["Options", "Record", "Rejected", "Source"]
