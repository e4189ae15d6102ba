"""`wdspipe ground`"""

from wdspipe.cli import options
from wdspipe.cli.options import argument, option
from wdspipe.cli.printing import counted, print_counts, print_json, print_written, progress
from wdspipe.ground import pipeline as grounding
from wdspipe.shards.finding.locate import locate


def ground(
    shards: list[str] = options.SHARDS,
    out: str = argument("OUT", "A new folder, or a store such as s3://bucket/name."),
    model: str = option(
        "NAME", "A GroundingDINO or OWL-ViT model on the hub, or its folder.", default=grounding.DEFAULT_DETECTOR
    ),
    threshold: float | None = option(
        "SCORE", "Keep boxes above it.  [default: 0.25 for GroundingDINO, 0.1 for OWL-ViT]"
    ),
    batch_size: int = option("N", "Images that the model takes at once.", default=8),
    device: str | None = option("NAME", "Such as cuda:1 or cpu.  [default: a GPU if there is one]"),
    shard_samples: int = option("N", "Most samples in a shard.", default=grounding.SHARD_SAMPLES),
    overwrite: bool = options.OVERWRITE,
    strict: bool = options.STRICT,
    as_json: bool = options.AS_JSON,
) -> None:
    """Copy shards, adding boxes for the phrases of each caption. After an interruption, the same command goes on.

    Example: wdspipe ground shards/photos shards/grounded --model google/owlvit-base-patch32
    """
    report = grounding.ground(
        locate(shards),
        out,
        model=model,
        threshold=threshold,
        shard_samples=shard_samples,
        batch_size=batch_size,
        device=device,
        strict=strict,
        overwrite=overwrite,
        progress=progress,
    )
    if as_json:
        print_json(vars(report))
        return
    made = f"{counted(report.samples, 'sample')} in {counted(report.shards, 'shard')}"
    print_written(made, out, f"with boxes: {report.grounded:,}; boxes: {report.boxes:,}", reused=report.reused)
    print_counts("Rejected", report.rejected, "sample", listed_in=report.rejected_file)
