"""The sentences that `Instructions` fills, and the groups of boxes that each must mark."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wdspipe.errors import UsageError
from wdspipe.samples.markers import BOX, END_OF_OBJECT, MARKERS, OBJECT, PREBOX, PREVISUAL, VISUAL
from wdspipe.tasks.options import checked_fields

RELATIONS, PEOPLE = "vg_relation", "pisc_relation_split"


class TemplateRules(NamedTuple):
    """The words that a template may use, and for each template its groups, as letters for the two boxes."""

    words: tuple[str, ...]
    groups: tuple[str, ...]


RULES = {
    RELATIONS: TemplateRules(
        ("subject", "object", "predicate", "copula", "auxiliary", "verb"),
        ("A B", "A B A B", "A A B", "B A B", "A B", "B A"),
    ),
    PEOPLE: TemplateRules(("relation",), ("A B", "AB")),
}

_INFINITIVES = {"has": "have", "says": "say", "wears": "wear", "and": "and"}
_GROUP = re.compile(f"{re.escape(VISUAL)}(?:{re.escape(BOX)})+|{re.escape(PREVISUAL + PREBOX)}")


def _visual(phrase: str, boxes: int = 1) -> str:
    return f"{OBJECT}{phrase}{END_OF_OBJECT}{VISUAL}{BOX * boxes}{END_OF_OBJECT}"


def _previsual(phrase: str) -> str:
    return f"{OBJECT}{PREVISUAL}{PREBOX}{OBJECT}{phrase}{END_OF_OBJECT}"


# What a question names is found after its words. What an answer reveals is looked for before them.
_SUBJECT, _OBJECT = _visual(" the {subject}"), _visual(" the {object}")
_NEW_SUBJECT, _NEW_OBJECT = _previsual(" the {subject}"), _previsual(" the {object}")
_IS = " {copula} {predicate}"
_ASK_OBJECT = f"Question: What {{auxiliary}}{_SUBJECT} {{verb}}? Answer:"
_ASK_SUBJECT = f"Question: What{_IS}{_OBJECT}? Answer:"

TEMPLATES = {
    RELATIONS: (
        f"{_visual('The {subject}')}{_IS}{_NEW_OBJECT}.",
        f"Question: What links{_SUBJECT} to{_OBJECT}? Answer:{_SUBJECT}{_IS}{_OBJECT}.",
        f"{_ASK_OBJECT}{_SUBJECT}{_IS}{_NEW_OBJECT}.",
        f"{_ASK_SUBJECT}{_NEW_SUBJECT}{_IS}{_OBJECT}.",
        f"{_ASK_OBJECT}{_NEW_OBJECT}.",
        f"{_ASK_SUBJECT}{_NEW_SUBJECT}.",
    ),
    PEOPLE: (
        f"Question: How are{_visual(' this person')} and{_visual(' that person')} related? Answer: {{relation}}.",
        f"Question: How are{_visual(' these two people', 2)} related? Answer: {{relation}}.",
    ),
}


def checked_templates(own: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Ours, with the caller's in their place, once each has been held against its groups."""
    templates = {name: list(texts) for name, texts in {**TEMPLATES, **own}.items()}
    for name, texts in templates.items():
        if name not in RULES:
            raise UsageError(f"there are templates for {' and '.join(RULES)}, not for {name!r}")
        rules = RULES[name]
        if len(texts) != len(rules.groups):
            raise UsageError(f"{name} needs {len(rules.groups)} templates, not {len(texts)}")
        for number, (text, groups) in enumerate(zip(texts, rules.groups, strict=True)):
            _check(f"template {number} of {name}", text, rules.words, list(map(len, groups.split())))
    return templates


def relation_words(subject: str, predicate: str, thing: str) -> dict[str, str]:
    infinitive = _INFINITIVES.get(predicate.lower())
    return {
        "subject": subject,
        "object": thing,
        "predicate": predicate,
        "copula": "" if infinitive else "is",
        "auxiliary": "does" if infinitive else "is",
        "verb": infinitive or predicate,
    }


def fill(template: str, words: Mapping[str, str]) -> str:
    """Where there is no copula, the space before it goes too."""
    return (template if words.get("copula") else template.replace(" {copula}", "")).format_map(words)


def _check(name: str, text: str, words: Sequence[str], sizes: list[int]) -> None:
    checked_fields(name, text, words)
    found = [group.count(BOX) or 1 for group in _GROUP.findall(text)]
    if found != sizes:
        raise UsageError(
            f"{name} marks groups of {found} boxes, and must mark {sizes}: write each group as {VISUAL} with "
            f"one {BOX} for each box, or as {PREVISUAL}{PREBOX}"
        )
    rest = _GROUP.sub("", text)
    if stray := [marker for marker in (*MARKERS[:2], VISUAL, BOX, PREVISUAL, PREBOX) if marker in rest]:
        raise UsageError(f"{name} has a {stray[0]} that belongs to no group: remove it")
