"""What the report's tests share."""

import csv
import io

PATHS = 45
HOSTILE_NAME = "=<b>$\\x$.json"
HOSTILE = [
    '</script><img src=x onerror="alert(1)"> <!--',
    "=HYPERLINK(A1)+1",
    r"$\frac{1}{$ \input{x} 50%",
    "స్నానాలగది దాటి ఆగండి",
]


def table_of(page, selector):
    """Returns the rows of a table's body as lists of text."""
    return page.eval_on_selector_all(
        f"{selector} tbody tr", "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
    )


def saved(page, selector, kind):
    """Presses a button that saves a file, and returns the file's bytes."""
    with page.expect_download() as download:
        page.locator(selector).get_by_role("button", name=kind, exact=True).first.click()
    return download.value.path().read_bytes()


def csv_rows(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


def overflows(page):
    """Whether the page is wider than a phone's screen."""
    page.set_viewport_size({"width": 390, "height": 800})
    return page.evaluate("document.documentElement.scrollWidth") > 390
