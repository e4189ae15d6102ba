"""A preview as HTML that needs nothing else: a whole page, or a fragment for a notebook."""

import base64
import hashlib
import html
import io
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from PIL import Image

from wdspipe.inspect.preview.cards import Card, DrawnBox, Piece, Preview, Section, colour_of
from wdspipe.inspect.preview.stored_view import stored_cards
from wdspipe.inspect.text import plain, shortened

_NAME_CHARACTERS = 200
_SMALL_SIDE = 128
"""Images up to this size are kept exactly, and enlarged without smoothing."""


def page(preview: Preview) -> str:
    """A whole page, which may run only its own script and fetch nothing, whatever the data holds."""
    script = _asset("page.js")
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {policy_hash(script)}"
    search = (
        '<span id="found" class="note" aria-live="polite"></span>'
        '<input id="search" type="search" placeholder="Search captions, keys and names" aria-label="Search">'
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(preview.title)}</title>\n{_style(preview)}</head>\n"
        f'<body class="wds">{_body(preview, search)}<script>{script}</script></body></html>\n'
    )


def fragment(value: Any) -> str | None:
    """How a sample or a batch shows in a notebook. None for a batch with nothing to show, which then shows its text.

    It has no script, which notebooks would drop. Hovering works without one.
    """
    if hasattr(value, "is_filler"):
        from wdspipe.inspect.preview.model_view import batch_preview  # It needs torch, which a sample does not.

        preview = batch_preview(value)
    else:
        preview = Preview("", "", [Section(stored_cards([value]))])
    if preview is None:
        return None
    return f'{_style(preview)}<div class="wds tex2jax_ignore mathjax_ignore">{_body(preview, "")}</div>'


def policy_hash(source: str) -> str:
    """The name by which a Content-Security-Policy allows one inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _asset(name: str) -> str:
    return files("wdspipe.inspect.preview").joinpath(name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    return "\n".join(html.escape(plain(line)) for line in text.split("\n"))


def _style(preview: Preview) -> str:
    cards = [card for section in preview.sections for card in section.cards]
    phrases = {piece.phrase for card in cards for piece in card.pieces if piece.phrase is not None}
    phrases |= {box.phrase for card in cards for box in card.boxes}
    rules = "".join(
        f".wds .p{n} {{ --colour: {colour_of(n)}; }} .wds .card:has(.p{n}:hover) .p{n} {{ --lit: 1; }}\n"
        for n in sorted(phrases)
    )
    return f"<style>\n{_asset('page.css')}{rules}</style>"


def _body(preview: Preview, controls: str) -> str:
    header = f'<h1>{_text(preview.title)}</h1><span class="note">{_text(preview.note)}</span>' if preview.title else ""
    legend = f'<p class="legend">{_pieces(preview.legend)}</p>' if preview.legend else ""
    return f"<header>{header}{controls}</header>{legend}\n" + "".join(
        _section(section, preview.columns) for section in preview.sections
    )


def _section(section: Section, columns: int) -> str:
    title = f'<h2>{_text(section.title)}<span class="note">{_text(section.note)}</span></h2>' if section.title else ""
    stretches = "".join(f'<i class="{kind}" style="flex-grow:{count}"></i>' for kind, count in section.strip)
    strip = f'<div class="strip">{stretches}</div>' if stretches else ""
    layout = f'class="row" style="--columns:{columns}"' if stretches else 'class="cards"'
    return f"<section>{title}{strip}<div {layout}>\n{''.join(map(_card, section.cards))}</div></section>\n"


def _card(card: Card) -> str:
    image = _image(card, card.image) if card.image else ""
    markup = [f'<p class="words" dir="auto">{_pieces(card.pieces)}</p>'] if card.pieces else []
    markup += [f'<p class="problem">{_text(problem)}</p>' for problem in card.problems]
    facts = "".join(f"<div><b>{_text(suffix)}</b> {_text(line)}</div>" for suffix, line in card.facts)
    if facts and card.pieces:
        names = ", ".join(suffix for suffix, _ in card.facts)
        markup.append(f'<details class="facts"><summary>{_text(names)}</summary>{facts}</details>')
    elif facts:
        markup.append(f'<div class="facts">{facts}</div>')
    name = f" <span>{_text(shortened(card.name, _NAME_CHARACTERS))}</span>" if card.name else ""
    title = f'<span class="key">{_text(card.title)}</span>'
    markup.append(f"<footer>{title}{name} <span>{_text(card.note)}</span></footer>")
    about = f'<div class="about">{" ".join(markup)}</div>'
    return f'<article class="card" style="--aspect:{card.aspect:.4f}">{image}{about}</article>\n'


def _image(card: Card, image: Image.Image) -> str:
    small = max(image.size) <= _SMALL_SIDE
    form = "png" if small else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, form, quality=82)
    source = f"data:image/{form};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    size = f'width="{image.width}" height="{image.height}"'
    tag = f'<img alt="" class="{"small" if small else ""}" {size} src="{source}">'
    width = min(image.width / image.height / card.aspect, 1)
    boxes = "".join(_box(box, inset, card) for box, inset in card.boxes_to_draw())
    return f'<div class="place"><div class="picture" style="width:{width:.2%}">{tag}{boxes}</div></div>'


def _box(box: DrawnBox, inset: int, card: Card) -> str:
    words = "".join(piece.text for piece in card.pieces if piece.phrase == box.phrase and piece.kind == "text")
    x1, y1, x2, y2 = box.corners
    place = f"inset:{y1:.2%} {1 - x2:.2%} {1 - y2:.2%} {x1:.2%};margin:{inset}px"
    if box.is_point:
        place = f"left:{x1:.2%};top:{y1:.2%}"
    classes = f"box phrase p{box.phrase}" + (" dashed" if box.dashed else "") + (" point" if box.is_point else "")
    return f'<div class="{classes}" style="{place}" title="{_text(words.strip()[:200])}"></div>'


def _pieces(pieces: Iterable[Piece]) -> str:
    markup = []
    for piece in pieces:
        classes: list[str] = [piece.kind] if piece.kind != "text" else []
        classes += [f"phrase p{piece.phrase}"] if piece.phrase is not None else []
        classes += ["unlearned"] if piece.hidden else []
        markup.append(f'<span class="{" ".join(classes)}">{_text(piece.text)}</span>' if classes else _text(piece.text))
    return "".join(markup)
