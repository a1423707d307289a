"""The nodes in ComfyUI's editor. It needs what the server's tests do, Playwright and Chromium."""

import shutil

import pytest
from test_comfyui_server import backend, pytestmark, started  # noqa: F401

playwright = pytest.importorskip("playwright.sync_api")
REPORT = "textarea.attnsel-report"


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    base = tmp_path_factory.mktemp("editor")
    with started(base, "pytorch-cross") as server, playwright.sync_playwright() as driver:
        options = dict(args=["--disable-background-networking"])
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), **options)
        page = browser.new_page(viewport={"width": 1900, "height": 1150})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(server.address), lambda route: route.abort())
        page.goto(server.address)
        page.wait_for_function("!!window.LiteGraph?.registered_node_types.AttnselReport")
        page.get_by_role("dialog").wait_for()  # the templates, which greet a new user
        page.keyboard.press("Escape")
        yield page, server


def shown_after_a_run(page, text):
    page.evaluate("app.queuePrompt(0, 1)")
    page.wait_for_function(
        f"text => document.querySelector('{REPORT}').value.includes(text)", arg=text
    )
    return page.locator(REPORT).input_value()


def test_the_report_shows_in_its_node_also_when_the_backend_is_bypassed(editor):
    page, server = editor
    graph = server.graph(backend("auto", rules="# one block\n*.0.*=math, *.0.self_attn=fp32"))
    page.evaluate("graph => app.loadApiJson(graph, 'saved')", graph)
    text = shown_after_a_run(page, "Attention runs on")
    assert "blocks.0.self_attn" in text and "'*.0.self_attn' has no effect" in text
    page.evaluate("app.graph.getNodeById(20).mode = 4")
    assert "own attention ran" in shown_after_a_run(page, "bypassed")


@pytest.mark.parametrize("word", ["attention", "sage", "flash"])
def test_a_search_finds_both_nodes(editor, word):
    page = editor[0]
    page.evaluate("app.graph.clear()")
    page.get_by_role("dialog").wait_for(state="detached")
    page.wait_for_timeout(1000)  # the canvas ignores clicks while a dialog fades
    page.mouse.dblclick(900, 700)
    page.get_by_role("dialog").locator("input").first.fill(word)
    for name in ("Backend", "Report"):
        found = page.get_by_role("dialog").get_by_text(f"Attention {name} (attnsel)")
        playwright.expect(found.first).to_be_visible()
    page.keyboard.press("Escape")


@pytest.mark.parametrize("name", ["fast", "sparse"])
def test_an_example_opens_from_the_template_browser(editor, name):
    page = editor[0]
    page.get_by_role("button", name="Templates").first.click()
    page.get_by_role("dialog").get_by_text("attnsel", exact=True).first.click()
    page.get_by_role("dialog").get_by_text(f"wan_{name}").first.click()
    is_open = "name => app.graph.getNodeById(2)?.widgets[0].value == name"
    page.wait_for_function(is_open, arg=name)
    kinds = page.evaluate("app.graph.nodes.map(node => node.constructor.type)")
    assert kinds.count("MarkdownNote") == 2 and None not in kinds
