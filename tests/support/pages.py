"""Web pages in a real browser."""


def open_offline(browser, file):
    """Return the text of the HTML `file`, whose images must all load without any other request."""
    page, urls = browser.new_page(), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(file.as_uri())
    assert [url for url in urls if not url.startswith("data:")] == [file.as_uri()]
    widths = page.eval_on_selector_all("img", "images => images.map(x => x.naturalWidth)")
    assert widths
    assert all(widths)
    return page.inner_text("body")
