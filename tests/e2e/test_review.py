"""`hffsl review` in Chromium, beside a capturing `hffsl serve`. Ordered scenario."""

import json
import re
import shutil

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from hffsl.curation.inbox import Inbox
from tests.support.commands import get_listening_addresses, invoke_cli, wait_until
from tests.support.images import encode_image, make_drawing, make_photo
from tests.support.pipelines import reproduce
from tests.support.running_command import get_origin, start_command
from tests.support.workspaces import copy_workspace, get_registry_state

pytestmark = pytest.mark.servers

MARKUP = "<img src=x onerror=alert(1)>"
PAGES = ("", "classes", "class?name=novel-00", "try", "findings", "inbox", "versions", "history")
TIMEOUT_MS = 60_000
STARTUP_TIMEOUT_MS = 300_000


def make_upload(label, index):
    content = encode_image(make_drawing(label, index))
    return {"name": f"{label}-{index}.png", "mimeType": "image/png", "buffer": content}


@pytest.fixture(scope="module")
def shop(dvc_template, tmp_path_factory):
    """Version 2 is the champion, and was trained with three wrong labels."""
    shop = copy_workspace(dvc_template, tmp_path_factory.mktemp("review") / "my shop")
    for index in range(3):
        make_drawing(f"base-0{index}", 50).save(shop.data / f"novel/novel-0{index}/wrong.png")
    reproduce(shop)
    invoke_cli(shop.root, "promote", 2)
    return shop


@pytest.fixture(scope="module")
def review(shop):
    with start_command(shop.root, shop.root.parent / "review.log", "hffsl", "review") as command:
        [command.login_url] = command.wait_for_urls()
        yield command
        assert "Traceback" not in command.read_log()


@pytest.fixture
def open_page(browser, review):
    """Return a function that opens a path in a new browser context, which must log no error."""
    origin, errors = get_origin(review.login_url), []
    expect.set_options(timeout=TIMEOUT_MS)

    def open_path(path="", **options):
        page = browser.new_page(base_url=origin, **options)
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("request", lambda x: x.url.startswith((origin, "data:")) or errors.append(x.url))
        page.goto(str(review.login_url))
        page.wait_for_selector("nav")
        page.goto(f"/{path}")
        expect(page.locator("[aria-busy]")).to_have_count(0, timeout=STARTUP_TIMEOUT_MS)
        return page

    yield open_path
    assert errors == []


def enter_label(page, label):
    page.locator("#label-dialog input").fill(label)
    page.keyboard.press("Enter")


def expect_toast(page, text):
    expect(page.locator("#toast")).to_contain_text(text)
    expect(page.locator("body.busy")).to_have_count(0)


def count_files(shop, label):
    return len([*shop.data.glob(f"*/{label}/*.png")])


def test_app_needs_token_and_refuses_other_sites(review, shop):
    origin, token = get_origin(review.login_url), review.login_url.params["token"]
    authorized = {"Authorization": f"Bearer {token}"}
    responses = [
        httpx.post(f"{origin}/classes/retire", data={"name": "base-00"}, headers=x, trust_env=False)
        for x in ({}, authorized | {"Origin": "http://127.0.0.1:1"}, authorized | {"Host": "a.org"})
    ]
    assert [response.status_code for response in responses] == [401, 403, 403]
    assert count_files(shop, "base-00") == 8
    processes = [psutil.Process(review.process.pid)]
    assert {address.ip for address in get_listening_addresses(processes)} == {"127.0.0.1"}


def test_each_page_fits_phone_and_shows_its_images(open_page):
    page = open_page(viewport={"width": 360, "height": 740})
    expect(page.locator(".tiles")).to_contain_text(
        re.compile(r"Version 2.*36 classes.*\d%", re.DOTALL)
    )
    for path in PAGES:
        assert page.goto(f"/{path}", wait_until="networkidle").ok
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.evaluate("[...document.images].every(x => !x.complete || x.naturalWidth)")
    assert page.goto("/class?name=absent").status == 404
    expect(page.get_by_role("alert")).to_contain_text("There is no class “absent”")


def test_classes_are_weakest_first_and_searchable(open_page):
    page = open_page("classes")
    pairs = [re.findall(r"\d+", x) for x in page.locator(".class .status").all_inner_texts()]
    rates = [int(pair[0]) / int(pair[1]) for pair in pairs if pair]
    assert rates == sorted(rates)
    assert len(rates) == 36
    page.get_by_role("searchbox").fill("NOVEL 11")
    page.keyboard.press("Enter")
    expect(page.locator(".class b")).to_have_text(["novel-11"])


def test_dropped_photo_shows_prediction_and_neighbors_and_can_be_added(open_page, shop):
    page = open_page("try")
    page.set_input_files("[type=file]", {"name": "a.png", "mimeType": "image/png", "buffer": b"x"})
    expect_toast(page, "a.png: not a readable image".capitalize())
    page.set_input_files("[type=file]", make_upload("base-05", 70))
    expect(page.locator(".prediction h2")).to_contain_text("base-05")
    expect(page.locator(".neighbor img")).to_have_count(6)
    page.get_by_role("button", name="Add to a class").click()
    page.keyboard.press("Enter")
    expect_toast(page, "Added 1 photo to “base-05”")
    page.keyboard.press("u")
    expect_toast(page, "Undone")
    assert count_files(shop, "base-05") == 8


def test_findings_are_decided_by_keyboard(open_page, shop):
    page = open_page("findings?kind=label_error")
    rows, selected = page.locator(".row:visible"), page.locator(".row.selected")
    expect(rows).to_have_count(3)
    files = [row.locator("[name=file]").input_value() for row in rows.all()]
    expect(selected).to_contain_text(files[0])
    page.keyboard.press("j")
    expect(selected).to_contain_text(files[1])
    page.keyboard.press("d")
    expect_toast(page, "Dismissed the label error")
    page.keyboard.press("x")
    expect_toast(page, "Removed 1 photo")
    assert not (shop.root / files[2]).exists()
    page.keyboard.press("a")
    expect_toast(page, f"Moved 1 photo to “base-0{files[0].split('/')[2][-1]}”")
    expect(page.locator(".empty")).to_contain_text("Nothing to review")
    page.keyboard.press("u")
    expect_toast(page, "Undone")
    expect(rows).to_have_count(1)
    page.keyboard.press("r")
    enter_label(page, "novel-09")
    expect_toast(page, "Moved 1 photo to “novel-09”")
    page.keyboard.press("u")
    expect(rows).to_have_count(1)
    output = invoke_cli(shop.root, "audit", "--format", "jsonl").stdout
    errors = [x["file"] for x in map(json.loads, output.splitlines()) if x["kind"] == "label_error"]
    assert errors == [files[0]]


def test_class_is_created_extended_renamed_merged_and_retired(open_page, shop):
    page = open_page("classes")
    page.get_by_role("button", name="New class").click()
    page.set_input_files("#new-class [type=file]", [make_upload("mug", x) for x in range(3)])
    for name in ("../mug", MARKUP):
        page.get_by_label("Name").fill(name)
        page.get_by_role("button", name="Create").click()
        expect(page.locator("dialog [role=alert]" if name != MARKUP else "h1")).to_contain_text(
            name
        )
    expect_toast(page, "Added 3 photos")
    page.set_input_files("[type=file]", make_upload("mug", 3))
    expect_toast(page, "Added 1 photo")
    page.locator(".photo").first.click()
    page.get_by_role("button", name="Remove").click()
    expect_toast(page, "Removed 1 photo")
    expect(page.locator(".photo")).to_have_count(3)
    for button, label, count in (("Rename", "mug", 3), ("Merge", "novel-10", 11)):
        page.get_by_role("button", name=button).click()
        enter_label(page, label)
        expect(page.locator("h1")).to_have_text(label)
        expect_toast(page, f"{button}d")
        assert count_files(shop, label) == count
    page.get_by_role("button", name="Retire").click()
    expect_toast(page, "Retired “novel-10”")
    assert count_files(shop, "novel-10") == 0
    page.goto("/history")
    for description in ("Retired", "Merged"):
        page.locator("form", has_text=description).get_by_role("button").click()
        expect_toast(page, f"Undone: {description}")
    assert (count_files(shop, "novel-10"), count_files(shop, "mug")) == (8, 3)


def test_second_browser_gets_error_for_image_that_has_moved(open_page, shop):
    pages = [open_page("class?name=novel-08") for _ in range(2)]
    for page in pages:
        page.locator(".photo").first.click()
    for page, text in zip(pages, ("Removed 1 photo", "is no longer in the catalog"), strict=True):
        page.get_by_role("button", name="Remove").click()
        expect_toast(page, text)
    assert (count_files(shop, "novel-08"), len([*shop.trash.glob("*/data/novel/novel-08/*")])) == (
        7,
        1,
    )


def test_captured_group_is_named_and_reaches_champion(open_page, shop, tmp_path):
    command = ("hffsl", "serve", "--port", "0", "--capture")
    with start_command(shop.root, tmp_path / "log", *command) as server:
        with httpx.Client(
            base_url=get_origin(server.wait_for_urls()[0]), trust_env=False
        ) as client:
            images = [encode_image(make_photo("rug", index)) for index in range(30)]
            client.post("/predict", files=[("files", image) for image in images], timeout=60)
            files = {"files": make_upload("novel-07", 80)["buffer"]}
            client.post("/feedback", files=files, data={"label": "novel-07"}, timeout=60)
        server.wait_until(lambda: shop.drift_file.exists() and '"/feedback"' in server.read_log())
    page = open_page()
    expect(page.locator("h2", has_text="Drift")).to_contain_text("Drifting")
    page.goto("/inbox")
    expect(page.locator(".group .photo")).to_have_count(30)
    page.locator(".group .photo").first.click()
    page.keyboard.press("a")
    enter_label(page, "rug")
    expect_toast(page, "Added 29 photos from the inbox to “rug”")
    page.locator(".row", has_text="Feedback").get_by_role("button", name="Accept").click()
    expect_toast(page, "to “novel-07”")
    page.locator(".row").get_by_role("button", name="Remove").click()
    expect(page.locator(".empty")).to_contain_text("The inbox is empty")
    assert Inbox(shop.inbox).list_items() == []

    page.goto("/")
    expect(page.locator("li", has_text="new classes")).to_contain_text("mug, rug")
    page.get_by_role("button", name="Train now").click()
    expect(page.locator("progress")).to_be_visible()
    expect(page.locator(".tiles")).to_contain_text(
        re.compile("Version 3.*38 classes", re.DOTALL), timeout=STARTUP_TIMEOUT_MS
    )
    wait_until(shop.last_run_digest.exists)


def test_blocked_version_shows_classes_and_is_promoted_and_rolled_back(open_page, shop):
    first, second = shop.data / "novel/novel-04", shop.data / "novel/novel-05"
    first.rename(temporary := shop.root / "swap")
    second.rename(first)
    shutil.move(temporary, second)
    reproduce(shop)
    page = open_page()
    page.get_by_role("link", name="See why").click()
    blocked = page.locator(".version", has_text="Version 4")
    expect(
        blocked.locator(".class", has_text="looks like 'novel-05'").locator("img")
    ).to_have_count(3)
    for button, number in (("Promote anyway", 4), ("Undo", 3), ("Roll back", 2), ("Undo", 3)):
        page.get_by_role("button", name=button).click()
        expect_toast(page, f"ersion {number} is the champion")
        assert get_registry_state(shop)[2]["champion"] == number


@pytest.mark.parametrize("name", ["dismissed-findings.json", "data/label-corrections.json"])
def test_invalid_file_is_shown_as_error(name, open_page, shop):
    (shop.root / name).write_text("<<<<<<< HEAD")
    expect(open_page("classes").get_by_role("alert").first).to_contain_text(name)
