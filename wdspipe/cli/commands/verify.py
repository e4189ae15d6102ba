"""`wdspipe verify`"""

from dataclasses import asdict
from itertools import groupby

import typer

from wdspipe.cli import jobs, options
from wdspipe.cli.options import option, switch
from wdspipe.cli.printing import counted, plain, print_json, silence_stdout, styled
from wdspipe.inspect.verify.verification import Comparison, Verdict, verify_sets

_COLOURS = {"error": "red", "warning": "yellow"}


def verify(
    shards: list[str] = options.SHARDS,
    against: list[str] | None = option("SHARDS", "A second set, which must share no image with the first."),
    near: bool = switch("--near", "Also find resized and recompressed copies: between two sets, or within one."),
    require: str = option("FIELD,...", "Fields that every sample needs: jpg,txt.", default=""),
    strict: bool = switch("--strict", "Exit with 1 for warnings too."),
    max_findings: int | None = option(
        "N", "Most findings to describe, of one problem in one shard.  [default: 10]", min=1
    ),
    workers: int | None = options.WORKERS,
    as_json: bool = options.AS_JSON,
) -> None:
    """Check every sample, and exit with 1 if any is damaged.

    The folder of a train and eval split is also checked for images on both sides.

    Example: wdspipe verify shards/demo --require jpg,txt
    """
    verdict = verify_sets(
        shards,
        against=against or (),
        required=require.lower().replace(",", " ").split(),
        work=jobs.work_of(workers),
        near=near,
        most_findings=max_findings,
    )
    errors, warnings = verdict.count("error"), verdict.count("warning")
    failed = bool(errors or (strict and warnings))
    try:
        if as_json:
            report = {"ok": not failed, "errors": errors, "warnings": warnings} | asdict(verdict)
            if verdict.comparison:
                report["disjoint"] = not (verdict.comparison.shared or verdict.comparison.near)
            print_json(report)
        else:
            _print_verdict(verdict)
    except BrokenPipeError:
        silence_stdout()  # The exit status still counts under `| head`.
    raise typer.Exit(int(failed))


def _print_verdict(verdict: Verdict) -> None:
    for shard, in_shard in groupby(verdict.findings, lambda finding: finding.shard):
        print(styled(shard, bold=True))
        for remedy, alike in groupby(in_shard, lambda finding: finding.remedy):
            for finding in alike:
                sample = f", sample {finding.key!r}" if finding.key is not None else ""
                more = f" (and {finding.count - 1:,} more)" if finding.count > 1 else ""
                severity = styled(finding.severity, _COLOURS[finding.severity], bold=True)
                print(f"  {severity}: " + plain(f"{finding.problem}{sample}: {finding.detail}{more}"))
            print(styled(f"    remedy: {remedy}", dim=True))
    if verdict.findings:
        print()
    if verdict.comparison:
        print(_compared(verdict.comparison))
    errors, warnings = verdict.count("error"), verdict.count("warning")
    outcome = styled(counted(errors, "error") if errors else "no damage", "red" if errors else "green", bold=True)
    besides = f", {counted(warnings, 'warning')}" if warnings else ""
    print(f"{counted(verdict.shards, 'shard')}, {counted(verdict.samples, 'sample')}: {outcome}{besides}", flush=True)


def _compared(comparison: Comparison) -> str:
    sets = "The sets of {:,} and {:,} samples".format(*comparison.samples)
    shared = comparison.shared + (comparison.near or 0)
    outcome = f"overlap in {counted(shared, 'sample')}" if shared else "are disjoint"
    outcome += f", {comparison.near:,} of them near copies" if comparison.near else ""
    apart = f", leaving aside {comparison.uncompared:,} with no readable content" if comparison.uncompared else ""
    caveat = "\nOnly exact copies were sought; --near finds resized and recompressed ones too."
    return f"{sets} {outcome}{apart}." + (caveat if comparison.near is None else "")
