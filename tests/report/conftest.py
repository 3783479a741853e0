import pytest

from fljax.report.figures import gallery
from fljax.report.figures.drawing import Picture


@pytest.fixture
def drawn(monkeypatch):
    """The figures by name, which are built but not rendered."""
    figures = {}

    def keep(figure, name):
        figures[name] = figure
        return Picture(name, b"", b"", 1)

    monkeypatch.setattr(gallery, "saved", keep)
    return figures
