"""Reads a page of the site."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.links, self.texts = set(), set(), [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(self.texts)
        self.commands = [text for text in self.texts if text.startswith(("pip in", "uv pip"))]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "a":
            self.links.append(dict(attributes)["href"])

    def handle_data(self, data):
        self.texts.append(data)
