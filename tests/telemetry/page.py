"""The status page as an operator sees it."""

import itertools

from tests.telemetry.tools import until

PHONE, DESKTOP = 390, 1280

_CARD = """const card = [...document.querySelectorAll(".model")].find(
    (each) => each.querySelector("h2").textContent === arguments[0]);"""

_FLAWS = """
const flaws = [];
for (const box of [document.documentElement, ...document.querySelectorAll(".card, .banner")]) {
  if (box.scrollWidth > box.clientWidth) flaws.push(`scrolls sideways: ${box.textContent}`);
}
for (const label of document.querySelectorAll(".chart text")) {
  const box = label.getBoundingClientRect();
  const card = label.closest(".card").getBoundingClientRect();
  if (box.height < 11) flaws.push(`too small: ${label.textContent}`);
  if (box.left < card.left || box.right > card.right) flaws.push(`cut off: ${label.textContent}`);
}
return flaws;
"""


class Page:
    """Pictures of it go in `folder`, for whoever wants to see what a test saw."""

    def __init__(self, browser, folder):
        self._browser = browser
        self._folder = folder
        self._serials = itertools.count(1)

    def show(self, address, scheme="http"):
        self._browser.resize(DESKTOP, 800)
        self._browser.open(f"{scheme}://{address}/")
        until(lambda: self._browser.texts("#link") == ["Live"])

    def texts(self, model, selector):
        """Those of the matches in a model's card. It fails an assertion if there is no card."""
        script = "return card && [...card.querySelectorAll(arguments[1])].map((e) => e.textContent)"
        texts = self._browser.run(_CARD + script, model, selector)
        assert texts is not None, f"{model} has no card"
        return texts

    def figure(self, model, label):
        texts = self.texts(model, ".figures dt, .figures dd")
        return dict(zip(texts[::2], texts[1::2], strict=True)).get(label)

    def await_verdict(self, model, *labels):
        """Waits for any of `labels`, and returns the reason that the page gives."""

        def reason():
            label, why = self.texts(model, ".title .badge, .why")
            assert label in labels, why
            return why

        return until(reason)

    def banners(self):
        return self._browser.texts(".banner")

    def await_banner(self, start):
        return until(lambda: [text for text in self.banners() if text.startswith(start)])[0]

    def check_looks(self):
        """Checks that all is in sight and legible, on a phone and a desktop, light and dark."""
        serial = next(self._serials)
        for width, scheme in itertools.product((PHONE, DESKTOP), ("dark", "light")):
            self._browser.prefer(scheme)
            self._browser.resize(width, 600)
            height = self._browser.run("return document.body.scrollHeight")
            self._browser.resize(width, min(height, 2400))
            picture = self._folder / f"page-{serial}-{width}-{scheme}.png"
            picture.write_bytes(self._browser.screenshot())
            assert self._browser.run(_FLAWS) == [], picture
