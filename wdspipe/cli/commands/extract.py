"""`wdspipe extract`"""

from dataclasses import asdict
from itertools import islice
from pathlib import Path

from wdspipe.cli import options
from wdspipe.cli.options import argument, option
from wdspipe.cli.printing import counted, counting, format_bytes, plain, print_json, progress
from wdspipe.errors import DataError, UsageError
from wdspipe.inspect.choosing import Filter, passing
from wdspipe.inspect.extraction import extract_samples
from wdspipe.shards.finding.locate import TAR_NAME, locate
from wdspipe.shards.manifest import MANIFEST
from wdspipe.shards.reading import warn
from wdspipe.shards.shard import Damage
from wdspipe.storage import urls


@options.with_options(chosen=options.filters)
def extract(
    chosen: Filter,
    shards: list[str] = argument("SHARDS... OUT", "The shards, and last the folder to write to."),
    output: str | None = option("OUT", "The folder, if it is not named last.", "--output", "-o"),
    overwrite: bool = options.OVERWRITE,
    limit: int | None = options.LIMIT,
    as_json: bool = options.AS_JSON,
) -> None:
    """Write samples to a folder, a file for each member.

    Example: wdspipe extract shards/demo unpacked/ --limit 20
    """
    if output is None:
        *shards, output = shards
        if not shards or TAR_NAME.search(output) or Path(output, MANIFEST).exists():
            raise UsageError("name the folder to write to, as in `wdspipe extract SHARDS OUT`")
    if not urls.is_local(urls.normalize(output)):
        raise UsageError("extract writes to a local folder only")
    found = locate(shards)
    damage: list[Damage] = []

    def on_damage(piece: Damage) -> None:
        warn(piece)
        damage.append(piece)

    with progress("samples", limit) as advance:
        samples = (sample for _, sample in counting(islice(passing(found, chosen, on_damage), limit), advance))
        done = extract_samples(samples, Path(urls.normalize(output)), overwrite=overwrite)
    if as_json:
        print_json(asdict(done) | {"damage": [asdict(piece) for piece in damage]})
    else:
        files = f"{counted(done.files, 'file')}, {format_bytes(done.bytes)}"
        renamed = f"; {done.renamed:,} with a repeated or unsafe key got another name" if done.renamed else ""
        print(f"Wrote {counted(done.samples, 'sample')} ({files}) to {plain(output)}{renamed}")
    if done.refused:
        more = f" (nor were {done.refused - 1:,} more)" if done.refused > 1 else ""
        raise UsageError(done.refusals[0] + more)
    if any(piece.samples for piece in damage):
        raise DataError("damaged samples were left out; `wdspipe verify` lists them")
