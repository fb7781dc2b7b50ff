"""Saves the commands' pictures with a mark, by which a later run knows that it may replace them."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARK = "Drawn by edgefuse"
SUFFIXES = (".png", ".svg", ".pdf")


def save(figure: "Figure", path: Path | str) -> None:
    field = "Software" if Path(path).suffix.lower() == ".png" else "Creator"
    figure.savefig(path, dpi=110, metadata={field: MARK})
