import csv

import pytest

from replaymem.cli import main


def assert_listed(source, buffer, capsys, *flags):
    """The command, which keeps no states, finds the episodes that the loaded buffer has."""
    capsys.readouterr()
    assert main(["inspect", str(source), "--episodes", "--csv", *flags]) == 0
    names, *rows = csv.reader(capsys.readouterr().out.splitlines())
    listed = dict(zip(names, zip(*rows, strict=True), strict=True))
    expected = buffer.episodes().as_dict()
    assert list(map(float, listed.pop("returns"))) == pytest.approx(expected.pop("returns"))
    assert listed == {name: tuple(map(str, column.tolist())) for name, column in expected.items()}
