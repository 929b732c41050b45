"""The chat page, in a real browser."""

import re

import pytest

from tests.support.needs import require_program
from tests.support.scripted_server import Script
from tests.support.serving import serving

pytestmark = pytest.mark.large

MARKUP = "<img src=x onerror=alert(1)><b>text</b>"
CODE = 'if a < b:\n    print("<i>")'
SCRIPT = Script(
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}{# </think> #}<think>",
    ["<s>", "<|end|>"],
    ["<think>", "</think>"],
    [
        ("user:GO ON", "</think>" + "and on " * 1200 + "<|end|>"),
        ("", f"Let me see.</think>## Here\nA **bold** {MARKUP}\n\n```python\n{CODE}\n```\nDone.<|end|>"),
    ],
)
# It looks up no name and calls no host but this one.
QUIET = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]


def test_a_conversation(windowed_bundle, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    models = [f"{name}={windowed_bundle}" for name in ("first", "second")]
    with serving(models, tmp_path, key="secret", script=SCRIPT) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 360, "height": 640}, permissions=["clipboard-read"])
        expect.set_options(timeout=30_000)
        faults, urls = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))

        page.goto(server.address)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        page.get_by_label("Model").select_option("second")
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        for _ in ("as it comes", "after a reload"):
            expect(page.locator(".assistant small")).to_have_text(
                re.compile(r"second · \d+ tokens · .* tokens/s")
            )
            expect(page.locator(".user")).to_have_text(f"{MARKUP}", use_inner_text=True)
            expect(page.locator(".assistant p").first).to_have_text(f"A bold {MARKUP}")
            expect(page.locator("#log img, #log b, #log i")).to_have_count(0)
            expect(page.get_by_text("Let me see.")).to_be_hidden()
            expect(page.get_by_role("button", name="Send")).to_be_visible()
            page.reload()
        page.locator(".assistant summary").press("Enter")
        expect(page.get_by_text("Let me see.")).to_be_visible()
        page.get_by_role("button", name="Copy").press("Enter")
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.get_by_label("Message").fill("GO ON")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant").last).to_contain_text("and on")
        page.keyboard.press("Escape")
        expect(page.locator(".assistant small").last).to_have_text("Stopped")
        server.wait_for_load(running=0)

        page.get_by_label("Message").fill(too_long := "A" * 9001)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("too long")
        expect(page.get_by_label("Message")).to_have_value(too_long)
        assert faults == [] and all(url.startswith(server.address) for url in urls)


PASTE = """async (data) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "pasted.png"));
  document.activeElement.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


def test_attaching_images(tiny_seeing, tiny_bundle, tmp_path):
    from PIL import Image
    from playwright.sync_api import expect, sync_playwright

    from tests.support.towers import encoded, picture

    (exif := Image.Exif())[0x0112] = 6
    picture(4000, 3000).save(photo := tmp_path / "photo.jpg", exif=exif)
    (text := tmp_path / "text.png").write_text("no image")
    models = [f"blind={tiny_bundle}", f"seeing={tiny_seeing('idefics3') / 'bundle'}"]
    with serving(models, tmp_path) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=QUIET)
        page, faults, sent = browser.new_page(viewport={"width": 360, "height": 640}), [], []
        expect.set_options(timeout=30_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
        page.goto(server.address)
        expect(page.get_by_label("Model")).to_have_value("blind")
        with page.expect_file_chooser() as chooser:
            page.get_by_label("Attach an image").press("Enter")
        chooser.value.set_files([photo, text])
        expect(page.get_by_role("alert")).to_contain_text("text.png is not an image")
        waiting = page.get_by_label("Remove this image")
        for count in (2, 3):
            page.evaluate(PASTE, encoded(picture(90, 60, count)))
            expect(waiting).to_have_count(count)
        waiting.last.press("Enter")
        page.get_by_label("Message").fill("WHAT?")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("reads only text")
        expect(waiting).to_have_count(2)

        page.get_by_label("Model").select_option("seeing")
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".assistant small")).to_contain_text("seeing")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        page.reload()
        expect(page.locator(".user img").first).to_have_js_property("naturalWidth", 1536)  # upright
        expect(page.get_by_label("Model")).to_have_value("seeing")
        page.evaluate(PASTE, encoded(picture(90, 60)))
        expect(waiting).to_have_count(1)
        page.screenshot(path=tmp_path / "page.png")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        with page.expect_response("**/api/chat"):
            page.get_by_role("button", name="Send").click()
        assert (
            sent[-1]["messages"][0] == sent[-2]["messages"][0] and len(sent[-1]["messages"][0]["images"]) == 2
        )
        assert len(sent[-1]["messages"][2]["images"]) == 1 and faults == []
