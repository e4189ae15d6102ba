"""`--question` and `--answer`: a table's rows as the turns that the user says they are."""

import re
from collections import Counter
from collections.abc import Sequence
from string import Formatter, ascii_uppercase
from typing import Any

from wdspipe.errors import BadSample, UsageError
from wdspipe.samples.dialects.fields import flag_in, is_filled
from wdspipe.samples.dialects.rows import exchanges
from wdspipe.samples.turns import ACCEPTED
from wdspipe.shards.tables.roles import CHOICES, folded, items_in, listed, match
from wdspipe.sources.layout import Layout, text_of
from wdspipe.sources.parsing.json_files import TableRow
from wdspipe.sources.tables.columns import cell_of

_LETTERED = re.compile(r"\(?([A-Z])[.):]\s+(.*)", re.DOTALL)
_QUESTIONS = re.compile(r"(.*\.)?(questions?|quer(y|ies)|prompts)")
_WORDS_OF_AN_OBJECT = ("answer", "text", "ground_truth", "content", "value")


class Questions:
    """Fills the template from each row. `names` are the source's columns, and `leading` its first rows."""

    def __init__(self, source: Layout, names: Sequence[str], leading: Sequence[TableRow]) -> None:
        template, answer = str(source.options.question).replace("\\n", "\n"), str(source.options.answer)

        def column(option: str, name: str) -> str:
            if found := [name] if name in names else match(names, [name]):
                return found[0]
            held = ", ".join(names[:30])
            raise UsageError(f"{option} names the column {name!r}, but {source.path.name} has only {held}")

        try:
            lines = [list(Formatter().parse(line)) for line in template.split("\n")]
        except ValueError as error:
            raise UsageError(f"--question cannot be filled: {error}; write {{{{ for {{") from None
        if any(spec or conversion for line in lines for _, _, spec, conversion in line):
            raise UsageError("--question takes only {COLUMN} between braces; write {{ for {")
        if template in names:
            raise UsageError(f"--question is a template: for that column, write '{{{template}}}'")
        self._lines = [
            [(text, "" if name is None else column("--question", name)) for text, name, _, _ in line] for line in lines
        ]
        self._asked = [name for line in self._lines for _, name in line if name]
        self._answer = column("--answer", answer)
        # Where this column holds a list, each of its questions has its own answer.
        self._questions = next((name for name in self._asked if _QUESTIONS.fullmatch(folded(name))), None)

        # Choices that the question leaves out still say what an answer's number means.
        others = (name for name in names if name != self._questions)
        lists = [name for name in others if any(_choices_in(cell_of(row, name)) for row in leading)]
        named = [name for name in lists if CHOICES.fullmatch(folded(name))]
        shown = [name for name in (*named, *lists) if name in self._asked]
        self._choices = next(iter(shown + named), None)
        self._first_number = self._numbering(leading)
        if self._first_number is not None:
            source.account.assume(f"A number in {answer} counts through {self._choices}, from {self._first_number}.")
        source.account.read_fields |= {name.partition(".")[0] for name in (*self._asked, self._answer)}

    def stated(self, row: TableRow) -> TableRow:
        """The row with its turns as `messages`. The commonest answer is learned, and all are kept as accepted."""
        if self._questions and isinstance(questions := cell_of(row, self._questions), list):
            each = [self._question(row | {self._questions: question}) for question in questions]
            answers = items_in(listed(cell_of(row, self._answer)))
            return row | {"messages": exchanges(each, [self._commonest(_answers_in(one)) for one in answers])}
        answers = self._answers(row)
        learned = self._commonest(answers)
        return row | {"messages": exchanges([self._question(row)], [learned]), ACCEPTED: answers}

    def _commonest(self, answers: list[str]) -> str:
        if not answers:
            raise BadSample("no answer", f"its {self._answer} is empty")
        return Counter(answers).most_common(1)[0][0]

    def _question(self, row: TableRow) -> str:
        """An empty cell takes its line along, as for the `D. {D}` of a question with three choices."""
        words_asked = [name for name in self._asked if name != self._choices]
        if words_asked and not any(is_filled(cell_of(row, name)) for name in words_asked):
            raise BadSample("no question", f"its {words_asked[-1]} is empty")
        lines = []
        for pieces in self._lines:
            line, filled = "", [is_filled(cell_of(row, name)) for _, name in pieces if name]
            for text, cell in ((text, name and cell_of(row, name)) for text, name in pieces):
                line += text
                if choices := _choices_in(cell):
                    line = "\n".join(filter(None, [line.rstrip(), *map(_lettered, choices.items())]))
                elif is_filled(listed(cell)):
                    line += _text(cell)
            lines += [line] if any(filled) or not filled else []
        return "\n".join(lines).strip()

    def _answers(self, row: TableRow) -> list[str]:
        cell = cell_of(row, self._answer)
        if self._first_number is None or not is_filled(cell):
            return _answers_in(cell)
        choices = list(_choices_in(cell_of(row, str(self._choices))).items())
        if not choices:  # An open question among the others.
            return _answers_in(cell)
        if (number := _number(cell)) is None or number - self._first_number not in range(len(choices)):
            raise BadSample("bad answer", f"{cell!r:.40} numbers none of its {len(choices)} choices")
        letter, words = choices[number - self._first_number]
        return [_lettered((letter, words)), letter, words] if self._choices in self._asked else [words]

    def _numbering(self, leading: Sequence[TableRow]) -> int | None:
        """The first choice's number, if the answers are numbers of choices. Some are a choice's own text instead."""
        fitting: Counter[int | None] = Counter({None: 0, 0: 0, 1: 0})  # The first of equals wins.
        for row in leading if self._choices else ():
            answer, cell = cell_of(row, self._answer), cell_of(row, str(self._choices))
            if choices := _choices_in(cell):
                number = _number(answer)
                fitting[None] += number is None or answer in (listed(cell) if number == answer else choices.values())
                fitting.update(first for first in (0, 1) if number is not None and 0 <= number - first < len(choices))
        return fitting.most_common(1)[0][0]


def _choices_in(cell: Any) -> dict[str, str]:
    """The words of each choice by its letter, from a list, an object of letters, or ARC's `label` and `text`."""
    value = listed(cell)
    if isinstance(value, dict) and isinstance(value.get("label"), list) and isinstance(value.get("text"), list):
        value = dict(zip(value["label"], value["text"], strict=False))
    if isinstance(value, dict) and all(len(str(letter)) == 1 for letter in value):
        return {str(letter): str(words).strip() for letter, words in value.items() if is_filled(words)}
    if not isinstance(value, list) or not all(isinstance(item, str | int | float) for item in value):
        return {}
    texts = [str(item).strip() for item in value]
    marked = {found[1]: found[2] for text in texts if (found := _LETTERED.fullmatch(text))}
    letters = ascii_uppercase if len(texts) <= len(ascii_uppercase) else map(str, range(1, len(texts) + 1))
    return marked if "".join(marked) == ascii_uppercase[: len(texts)] else dict(zip(letters, texts, strict=False))


def _lettered(choice: tuple[str, str]) -> str:
    return "{}. {}".format(*choice)


def _answers_in(cell: Any) -> list[str]:
    """One answer, a list, or objects such as VQAv2's. Text that spells a list of anything but texts is one answer."""
    if isinstance(cell, str) and isinstance(spelled := listed(cell), list):
        is_texts = all(isinstance(item, str) or (isinstance(item, dict) and "answer" in item) for item in spelled)
        cell = spelled if is_texts else cell
    if isinstance(cell, dict):
        return _answers_in(cell[next((name for name in _WORDS_OF_AN_OBJECT if name in cell), "answer")])
    if isinstance(cell, list):
        return [answer for item in cell for answer in _answers_in(item)]
    return [_text(cell)] if is_filled(cell) else []


def _text(cell: Any) -> str:
    return ("yes" if cell else "no") if isinstance(cell, bool) else text_of(cell).strip()


def _number(cell: Any) -> int | None:
    number = None if isinstance(cell, bool) or str(cell).strip().isalpha() else flag_in(cell)
    return int(number) if number is not None and number.is_integer() else None
