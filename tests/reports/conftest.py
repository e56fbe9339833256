import pytest

import dbscan_db


@pytest.fixture
def draw(conn, tmp_path):
    def write_report(extension="html", table="t", **options):
        return dbscan_db.report(conn, table, tmp_path / f"map.{extension}", overwrite=True, **options)

    return write_report


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    from reports import browsers

    with getattr(browsers, request.param)() as tab:
        yield tab


@pytest.fixture
def tab(browser):
    """The browser, checked for errors and requests. A request that the page's policy blocks is an error."""
    yield browser
    assert (browser.errors, browser.requested_urls) == ([], [])
