"""The SQL that an error suggests for a column of the wrong type keeps that column's values."""

import re
from datetime import UTC, datetime

import pytest
from oracle import fill_table


@pytest.mark.parametrize(
    ("column", "arguments", "expected"),
    [
        (("int", [12]), ["--time-eps", "1d", "--time"], datetime(1970, 1, 1, 0, 0, 0, 12_000, UTC)),
        (("text", ["$1,250.50"]), ["--min-weight", "1", "--weight"], 1250.5),
    ],
)
def test_the_suggested_sql_adds_a_column(conn, cli, column, arguments, expected):
    fill_table(conn, [0], **{'"MONTH"': column})
    message = cli("cluster", "t", "--eps", "1m", *arguments, "MONTH").stderr
    assert " TYPE " not in message
    conn.execute(re.search(r"ALTER TABLE .*? STORED", message)[0])
    assert conn.execute('SELECT "MONTH", "MONTH_converted" FROM t').fetchone() == (column[1][0], expected)
