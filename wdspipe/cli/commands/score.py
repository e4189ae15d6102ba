"""`wdspipe score`"""

import logging
from pathlib import Path
from typing import Any

from wdspipe.cli import jobs, options
from wdspipe.cli.options import argument, option, switch
from wdspipe.cli.printing import counted, plain, print_json, print_table
from wdspipe.curate.joining import JoinedFiles
from wdspipe.curate.predictions import Reading, read_predictions
from wdspipe.curate.results import as_text
from wdspipe.errors import UsageError
from wdspipe.predict.files import rows_file
from wdspipe.predict.scoring import METRICS, Scorer
from wdspipe.samples.box_styles import ALL_STYLES
from wdspipe.shards.finding.locate import locate

logger = logging.getLogger("wdspipe")

_TITLES = {"exact": "exact match", "vqa": "VQA accuracy", "anls": "ANLS", "boxes": "F1", "points": "F1"}
_MARKS = "Boxes and points"


def score(
    shards: list[str] = options.SHARDS,
    predictions: Path = argument("PREDICTIONS", "What predict wrote, or rows of key, text and perhaps phrase."),
    metric: str | None = option("|".join(METRICS), "[default: boxes or points if any, else exact]"),
    by: str | None = option("COLUMN", "Also for each value of a column, or of an SQL expression."),
    joins: list[Path] | None = jobs.JOINS,
    out: str | None = option("FILE", "Write each sample's score, for --join.", "--out", "-o"),
    answered_only: bool = switch("--answered-only", "Leave out what has no answer. Else it is wrong."),
    box_style: str | None = option(
        "NAME", f"For text not from predict: {', '.join(ALL_STYLES)}, or module:Class.", group=_MARKS
    ),
    processor: str | None = option(
        "NAME", "For such text, the model whose resizing is undone. Gives the style.", group=_MARKS
    ),
    iou: float = option("X", "The overlap from which a box is right.", default=Scorer.iou, group=_MARKS),
    radius: float = option(
        "X", "How far a point may miss a stored point, of the longer side.", default=Scorer.radius, group=_MARKS
    ),
    encoding: str | None = jobs.ENCODING,
    overwrite: bool = options.OVERWRITE,
    as_json: bool = options.AS_JSON,
) -> None:
    """Score a model's answers.

    Example: wdspipe score shards/val predictions.jsonl --by phrases -o scores.jsonl
    """
    if not predictions.is_file():
        raise UsageError(f"{predictions} is not a file: the last argument is the predictions")
    path = None if out is None else rows_file(out)
    if path and path.exists() and (not overwrite or Path(path.url).resolve() == predictions.resolve()):
        raise UsageError(f"{path} exists: choose another file{'' if overwrite else ', or pass --overwrite'}")
    if joins and by is None:
        raise UsageError("--join adds columns for --by, which is not given")
    scorer = Scorer(
        predictions=read_predictions(predictions, encoding),
        reading=Reading.named(box_style, processor),
        metric=metric,
        iou=iou,
        radius=radius,
        answered_only=answered_only,
    )
    found, work = locate(shards), jobs.work_of(None)
    result = scorer.score(found, work)
    if by is not None:
        result["by"] = scorer.by(by, found, JoinedFiles(joins=joins or (), encoding=encoding), work)
    if path:
        scorer.write(path)
    if result.get("without_boxes") == result["predictions"]:
        logger.warning("no text has a box: is the style right, and was it decoded without skip_special_tokens=True?")
    if cut := sum(reply.is_cut for one in scorer.scored for reply in one.replies):
        logger.warning("%s ended at --max-new-tokens", counted(cut, "answer"))
    if as_json:
        print_json(result)
        return
    print_table(_lines(result), "<><")
    if result.get("without_boxes"):
        print(f"No box in {result['without_boxes']:,} of {counted(result['predictions'], 'prediction')}.")
    if result["not_predicted"]:
        fate = "left out" if answered_only else "counted as wrong (see --answered-only)"
        print(f"No prediction for {counted(result['not_predicted'], 'sample')}: {fate}.")
    if result["not_scored"]:
        print(f"Left out {counted(result['not_scored'], 'answered sample')} that this --metric cannot score.")
    if by is not None:
        print()
        _print_groups(by, result)


def _lines(result: dict[str, Any]) -> list[list[str]]:
    def line(title: str, name: str, note: str) -> list[str]:
        return [title, _shown(result, name, result[name]), note]

    if result["metric"] == "boxes":
        at = f"at IoU {result['iou']:g}"
        return [
            line(f"accuracy {at}", "accuracy", f"of {counted(result['phrases'], 'phrase')}"),
            line(f"recall {at}", "recall", f"of {result['true_boxes']:,} true boxes"),
            line(f"precision {at}", "precision", f"of {result['written_boxes']:,} written boxes"),
            line(f"F1 {at}", "score", ""),
            line("mean IoU", "mean_iou", "over the true boxes"),
        ]
    if result["metric"] == "points":
        note = f"the mean of {counted(result['phrases'], 'phrase')}"
        return [line("recall", "recall", ""), line("precision", "precision", ""), line("F1", "score", note)]
    return [line(_TITLES[result["metric"]], "score", f"of {counted(result['samples'], 'sample')}")]


def _print_groups(column: str, result: dict[str, Any]) -> None:
    titles = {"accuracy": "accuracy", "recall": "recall", "precision": "precision", "score": _TITLES[result["metric"]]}
    names = [name for name in titles if name in result]
    lines = [
        [plain(as_text(group["value"])) or "(none)", f"{group['samples']:,}"]
        + [_shown(result, name, group[name]) for name in names]
        for group in result["by"]
    ]
    print_table(lines, "<" + ">" * (len(names) + 1), [plain(column), "samples", *(titles[name] for name in names)])


def _shown(result: dict[str, Any], name: str, share: float) -> str:
    return f"{share:.3f}" if name == "mean_iou" or result["metric"] == "anls" else f"{share:.1%}"
