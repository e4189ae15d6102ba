"""`wdspipe predict`"""

from wdspipe.cli import jobs, options
from wdspipe.cli.options import option, switch
from wdspipe.predict.calling import Caller
from wdspipe.predict.files import rows_file
from wdspipe.predict.mapping import MapJob
from wdspipe.predict.models import processor_of, resolved, trained_options
from wdspipe.shards.finding.locate import locate

_BATCHES_TOGETHER = 4
"""So that batches can be of like lengths, and packed rows full."""
_KEPT_EVERY = 256


def predict(
    shards: list[str] = options.SHARDS,
    model: str = option("NAME", "A model on the hub, or a folder: a checkpoint, a run or a LoRA adapter.", default=...),
    out: str = jobs.ROWS_FILE,
    loss: bool = switch("--loss", "Give each sample's loss, and generate nothing."),
    processor: str | None = option("NAME", "[default: the model's]"),
    max_length: int = option("N", "Tokens in a prompt, or in a packed row.", default=4096, min=2),
    settings: list[str] | None = option(
        "NAME=VALUE", "An option of ModelInputs: grounding=refer. Repeatable.", "--set"
    ),
    max_new_tokens: int = option("N", "Most tokens in an answer.", default=256, min=1),
    batch_size: int = option("N", "Answers generated at once.", default=8, min=1),
    device: str | None = option("NAME", "Such as cuda:1 or cpu.  [default: a GPU if there is one]"),
    cluster: str | None = jobs.CLUSTER,
    overwrite: bool = options.OVERWRITE,
    strict: bool = options.STRICT,
    as_json: bool = options.AS_JSON,
) -> None:
    """Write a model's answers, or its loss, for each sample.

    After a kill the same command goes on. For several GPUs, start it with
    `torchrun --nproc-per-node 8 -m wdspipe predict ...`.

    Example: wdspipe predict shards/val --model run -o answers.jsonl --set grounding=refer
    """
    path, found, name = rows_file(out), locate(shards), resolved(model)
    processor = processor or processor_of(name)
    from wdspipe.predict.predicting import Answers, Losses

    predictor = (Losses if loss else Answers)(
        model_name=name,
        processor_name=processor,
        max_length=max_length,
        options=trained_options(name, options.parse_settings(settings)),
        device=device,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
    )
    caller = Caller(predictor, _BATCHES_TOGETHER * batch_size, strict)
    job = MapJob(path, found, caller, predictor.fingerprint(), _KEPT_EVERY)
    jobs.print_mapped(job.run(jobs.work_of(1, cluster), overwrite=overwrite), out, as_json)
