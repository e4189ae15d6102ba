"""What a table's first rows say against the roles that its columns were given by their names."""

import re
from collections.abc import Sequence

from wdspipe.errors import UsageError
from wdspipe.shards.tables.roles import LABELS, QUESTIONS, folded, match, question_options
from wdspipe.sources.tables.columns import Columns

_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_TEXTS = re.compile(r"""\s*\[["'].*["']\]\s*""", re.DOTALL)
_NUMBER = re.compile(r"\s*-?[\d.]+\s*")
_SMALL_NUMBER = re.compile(r"\s*\d{1,3}\s*")
_PROSE = re.compile(r"\s*\S+\s+\S+\s+\S.*|.*[\u2e80-\u9fff]{4}.*", re.DOTALL)
"""Three words, or a script without spaces."""
_ANSWERS = re.compile(r"(answer|response|completion|solution|chosen)s?")
_OTHER_ANSWERS = re.compile(r"(\w+answer|output|target|gt|groundtruth|correct\w*|answer(key|text|idx|index))s?")
_SHAPES = re.compile(r".*(polygon|point|segmentation|coordinate|box(es)?(2d)?)s?|.*shape.*")
"""These three match folded names."""


def check_words(columns: Columns) -> None:
    """Refuse captions or classes, in a column that the user has not named, that seem to be none."""
    are_classes = columns.has_classes and not columns.options.label_column
    if not (are_classes or (columns.captions and not columns.options.caption_column)):
        return
    name = columns.labels[0] if are_classes else columns.captions[0]
    cells = [row[name] for row in columns.leading if isinstance(row.get(name), str)]
    if 2 * sum(bool(_OBJECTS.match(cell)) for cell in cells) > len(cells):
        raise UsageError(
            f"the column {name} of {columns.origin} holds objects, not words: name the columns with "
            f"--box-column, --caption-column or --label-column ({columns.listed()})"
        )
    may_be_numbers = match([name], ["caption", "captions"])  # As in sets of digits to read.
    for kind, pattern in {"lists": _TEXTS, **({} if may_be_numbers else {"numbers": _SMALL_NUMBER})}.items():
        if cells and not are_classes and all(map(pattern.fullmatch, cells)):
            raise UsageError(
                f"the column {name} of {columns.origin} seems to hold {kind}, such as {cells[0]!r:.60}: to store its "
                f"cells as captions all the same, pass --caption-column {name}"
            )


def check_questions(columns: Columns) -> None:
    """Refuse questions that would become captions, or be lost while their answers become classes."""
    if columns.options.caption_column is not None or columns.options.label_column or columns.options.transform:
        return
    names = [name for name in columns.names if "." not in name]
    answers = [name for name in names if _ANSWERS.fullmatch(folded(name))]
    asking = [name for name in names if columns.mostly(name, re.compile(r"[^?？]*[?？].*", re.DOTALL))]
    if columns.captions:
        is_prompt = answers and match(columns.captions[:1], ["prompt", "text"])
        is_asking = columns.captions[0] in asking and not match(columns.captions[:1], ["caption", "captions"])
        questions = columns.captions[:1] if is_prompt or is_asking else []
    else:
        asking = [name for name in asking if columns.mostly(name, _PROSE)]
        questions = [] if columns.boxes else match(names, QUESTIONS) + asking
    answers += [name for name in names if _OTHER_ANSWERS.fullmatch(folded(name))] + match(names, [*LABELS, "labels"])
    if questions and (answers := [name for name in answers if name != questions[0]]):
        raise UsageError(
            f"{columns.origin} seems to hold questions in {questions[0]} and their answers in {answers[0]}: pass "
            f"{question_options(names, questions[0], answers[0])}, or name what else it holds ({columns.listed()})"
        )


def check_described(columns: Columns, others: Sequence[str], *, is_strict: bool) -> None:
    """Refuse a table in which no column but the images was recognised. `others` are the rest.

    Unless `is_strict`, columns such as ids may pass, and only shapes, or words beside images, are refused.
    """
    numbers = [name for name in others if name[0] == "#" and columns.mostly(name, _NUMBER)]
    shapes = [name for name in columns.names if name.partition(".")[0] in others and _SHAPES.fullmatch(folded(name))]
    if len(numbers) >= 4 or shapes:
        column = shapes[0] if shapes else ",".join(numbers[:4])
        raise UsageError(
            f"{columns.origin} seems to have shapes in {column}: if they are boxes, pass --box-column '{column}' and "
            f"their --box-format; to lose them, --caption-column '' ({columns.listed()})"
        )
    if is_strict or (columns.images and any(columns.mostly(name, _PROSE) for name in others)):
        raise UsageError(
            f"{columns.origin} has no column of captions: name it with --caption-column, state a question with "
            f"--question and --answer, or pass --caption-column '' for bare images ({columns.listed()})"
        )
