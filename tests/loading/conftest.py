import pytest

from tests.loading.kit import WorkersInThisProcess
from wdspipe.loading import supply
from wdspipe.loading.stages import batch, kinds, pipeline


@pytest.fixture
def quick_workers(monkeypatch):
    monkeypatch.setattr(supply, "Workers", WorkersInThisProcess)
    monkeypatch.setattr(batch, "_MOST_HELD_SAMPLES", 250)  # So that buckets do go out short.


@pytest.fixture
def delivered_pieces(monkeypatch):
    """The pieces of all rows that this process collates."""
    pieces, collate = [], pipeline.collate_rows

    def noting(task, rows, **options):
        pieces.extend(piece for row in rows for piece in row)
        return collate(task, rows, **options)

    monkeypatch.setattr(pipeline, "collate_rows", noting)
    return pieces


@pytest.fixture
def quick_measuring(monkeypatch):
    """For tests in which shares do not matter."""
    monkeypatch.setattr(kinds, "_MEASURED_SAMPLES", 30)
    monkeypatch.setattr(kinds, "_MOST_MEASURED_SAMPLES", 240)
