"""Plain tables, for the commands that list models."""

from collections.abc import Container, Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table


def print_table(titles: Sequence[str], numbers: Container[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(title, justify="right" if title in numbers else "left") for title in titles)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(str(cell or "") for cell in row))
    # Never narrower than the cells: a name that is cut short cannot be copied.
    Console(width=1000, markup=False, highlight=False, emoji=False).print(table)
