"""`Trainer`: `transformers.Trainer` for a `Loader`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from itertools import islice
from typing import Any

import torch
import transformers
from transformers.utils.versions import require_version

from wdspipe.errors import UsageError, check_count, require
from wdspipe.loading.loader import Loader, offer_device, stream_of
from wdspipe.loading.weights import learned_count, sum_gradients_once
from wdspipe.tasks.batches import Batch, keys_of
from wdspipe.tasks.items import NO_LABEL
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.checking import check_packing
from wdspipe.tasks.models.isolation import recurrent_layers, sample_bounds
from wdspipe.tasks.models.task import ModelInputs
from wdspipe.trainers.evaluation import Evaluation
from wdspipe.trainers.journal import Journal
from wdspipe.trainers.records import Records
from wdspipe.trainers.run import TrainingRun, last_whole_checkpoint

_NO_PREDICTIONS = ["cache", "image_outputs", "video_outputs"]
"""Outputs of vision-language models that have no row for each sample, and cannot be gathered."""


class Inputs(ModelBatch):
    """Any batch as a model's keywords, which is how `compute_loss` gets it. The loss is multiplied by `weight`."""

    weight = 1.0


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the same arguments, for a `Loader` as `train_dataset` or `eval_dataset`.

    The loader's own batch size, workers and seed count, and not those of `args`. An epoch is one iteration of
    it. Checkpoints hold its state, and every learned token of a step weighs the same. See `docs/trainers.md`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *rest: Any,
        **options: Any,
    ) -> None:
        require_version("transformers>=5.27", "wdspipe.Trainer needs it.")
        require("accelerate", extra="trainer", purpose="Trainer")
        is_loader = isinstance(train_dataset, Loader)
        # The base class would refuse a loader whose length is not known yet.
        super().__init__(model, args, data_collator, None if is_loader else train_dataset, *rest, **options)
        self.train_dataset = train_dataset
        self._run: TrainingRun | None = None
        self._evaluation: Evaluation | None = None
        self._records: Records | None = None
        self._current: Inputs | None = None
        if self.label_smoother is not None and self._shifts_labels:  # The base class shifts for models of text alone.
            self.label_smoother: Any = partial(self.label_smoother, shift_labels=True)
        # Wrapped and not overridden, so that it also holds for a subclass with a loss of its own.
        self.compute_loss: Callable[..., Any] = self._weighted(self.compute_loss)

    def train(self, resume_from_checkpoint: Any = None, *rest: Any, allow_changes: bool = False, **options: Any) -> Any:
        """Train, or go on from a checkpoint with the very batches that were to come.

        Args:
            resume_from_checkpoint: a checkpoint's folder, or True for the last whole one in `output_dir`. With True
                and no checkpoint yet, training starts from the beginning.
            allow_changes: resume although the loader's weights, shards or task settings have changed.
        """
        if not isinstance(self.train_dataset, Loader):
            return super().train(resume_from_checkpoint, *rest, **options)
        self._adopt(self.train_dataset)
        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:
            checkpoint = last_whole_checkpoint(self.args.output_dir)
        run = TrainingRun(self.train_dataset, self.args)
        if checkpoint is not None and not self.args.ignore_data_skip:
            run.load(checkpoint, allow_changes=allow_changes)
        records = Records(self.train_dataset, self.args, self._copies)
        # The base class sees an iterable without a length, which it must neither count nor skip through.
        with (
            _changed(self.args, max_steps=run.plan_steps(), ignore_data_skip=True, average_tokens_across_devices=True),
            _changed(self, _run=run, _records=records),
        ):
            self.add_callback(run)
            self.add_callback(records)
            try:
                return super().train(checkpoint, *rest, **options)
            finally:
                self.remove_callback(run)
                self.remove_callback(records)
                records.close()

    def batch_at(self, step: int) -> list[Any]:
        """The batches of that optimizer step, rank by rank and without fillers, from the journal in `output_dir`.

        Steps count from 1, as in the logs. One process can call it alone, also in a later script.
        """
        check_count("step", step)
        if not isinstance(self.train_dataset, Loader):
            raise UsageError("batch_at needs the run's Loader as train_dataset")
        batches = Journal(self.args.output_dir).entry(step)["batches"]
        return [self.train_dataset.rebuild(batch["address"]) for batch in batches]

    def log(self, logs: dict[str, float], *rest: Any, **options: Any) -> None:
        if self._records is not None and self._run is not None:
            if not self._run.epoch_length:
                self.state.epoch = max(self.state.epoch or 0, self._records.passes)
            if "loss" in logs:
                logs.update(self._records.logs)
            if logs.get("train_runtime"):
                logs["train_samples_per_second"] = round(self._records.samples / logs["train_runtime"], 3)
        super().log(logs, *rest, **options)

    def get_train_dataloader(self) -> Any:
        if self._run is not None:
            return self._run
        return self.train_dataset if isinstance(self.train_dataset, Loader) else super().get_train_dataloader()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The base class would end an epoch after the run's planned steps. Ours end with the loader's iteration."""
        values = super().set_initial_training_values(args, dataloader)
        if self._run is None:
            return values
        epochs, _, examples, samples, batch_size, _, steps = values
        return epochs, sys.maxsize, examples, samples, batch_size, sys.maxsize * args.gradient_accumulation_steps, steps

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        return given if isinstance(given, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Loader) else super().get_test_dataloader(test_dataset)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """The batches of one optimizer step, and how many tokens they have to learn."""
        if self._records is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = []
        for batch in islice(epoch_iterator, num_batches):
            batches.append(self._inputs(batch, self.train_dataset))
            self._records.add_batch(batches[-1])
        if not batches:
            self.control.should_epoch_stop = True
            return [], None
        tokens = self._get_num_items_in_batch(batches, device)
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = tokens is not None or self.compute_loss_func is not None
        if is_scaled:
            for batch in batches:
                batch.weight = float(not batch.is_filler)
        else:  # Each loss is its own batch's mean, and the base class divides it by the number of batches.
            counts = [self._learned_count(batch) for batch in batches]
            average = self.accelerator.gather(torch.tensor([sum(counts)], device=device)).double().mean().item()
            for batch, count in zip(batches, counts, strict=True):
                batch.weight = count and len(batches) * count / average
        return batches, tokens

    def training_step(self, model: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        with _changed(self, _current=inputs if isinstance(inputs, Inputs) else None):
            loss = super().training_step(model, inputs, *rest, **options)
        if self._records is not None:
            self._records.add_loss(loss)
        return loss

    def evaluation_loop(self, dataloader: Any, *rest: Any, **options: Any) -> Any:
        """The loss is the mean over all learned tokens, and so the same for any batch size and number of ranks."""
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *rest, **options)
        self._adopt(dataloader)
        if dataloader is self.train_dataset and self._run is not None:
            raise UsageError("the training loader cannot also evaluate, as that would move it: build a second one")
        if stream_of(dataloader).is_endless:
            raise UsageError("a resampled loader never ends: to evaluate on it, give it steps")
        if self.args.batch_eval_metrics:
            raise UsageError("batch_eval_metrics must know the last batch ahead: use preprocess_logits_for_metrics")
        evaluation = Evaluation(self.accelerator, self._copies)
        with (
            _changed(self, _evaluation=evaluation, gather_function=evaluation.gather),
            _changed(self.args, average_tokens_across_devices=False),  # So each loss is its own batch's mean.
            _changed(dataloader, restart=True),
        ):
            output = super().evaluation_loop(evaluation.batches(dataloader, self._inputs), *rest, **options)
        return evaluation.completed(
            output, options.get("metric_key_prefix", "eval"), stream_of(dataloader).pacing.rank_timeout
        )

    def prediction_step(self, model: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *rest, **options)
        if inputs.rows and not rest[1:] and options.get("ignore_keys") is None:
            options["ignore_keys"] = _NO_PREDICTIONS
        tokens = self._learned_count(inputs)
        loss, logits, labels = super().prediction_step(model, inputs, *rest, **options)
        self._evaluation.add(loss, tokens)
        return loss, logits, labels

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        """After the base class's step the model is on its device and sharded, so that packing can be checked."""
        if self._run is None:
            return super()._prepare_for_training(*arguments, **options)
        is_wrapped = self.model_wrapped is not self.model or self.is_fsdp_enabled or self.is_deepspeed_enabled
        # An evaluation marks a model as prepared. Training would then leave out DDP, and each rank would learn alone.
        if self.args.world_size > 1 and not is_wrapped and vars(self.model).get("_is_accelerate_prepared"):
            del self.model._is_accelerate_prepared
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        prepared = super()._prepare_for_training(*arguments, **options)
        sum_gradients_once(self.model.modules())
        config = stream_of(self.train_dataset).config
        for task in map(config.task_of, range(len(config.kinds))):
            if isinstance(task, ModelInputs):
                check_packing(self.model_wrapped if self.is_deepspeed_enabled else self.model, task)
        return prepared

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """An evaluation divides by the batch's own tokens. The base class would take a split model's share of them."""
        tokens = super()._get_num_items_in_batch(batch_samples, device)
        if tokens is None:
            return None
        tokens = torch.as_tensor(tokens).as_subclass(torch.Tensor)
        return tokens if self._evaluation is None else (tokens * self._copies).clamp(min=1)

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        if not isinstance(inputs, Inputs):
            return prepared
        # Smoothing keeps the labels from the model, and an encoder-decoder would have made its decoder's ids of them.
        has_decoder = self.label_smoother is not None and getattr(self.model.config, "is_encoder_decoder", False)
        if has_decoder and "labels" in prepared and "decoder_input_ids" not in prepared:
            prepared["decoder_input_ids"] = _decoder_ids(prepared["labels"], self.model.config.get_text_config())
        vars(prepared).update(vars(inputs))  # The base class has made it anew, of its items alone.
        return prepared

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank comes here for each checkpoint that can be resumed, just before its last file is written."""
        super()._save_rng_state(output_dir)
        if self._run is not None:
            self._run.save(output_dir, self.state.global_step)

    @property
    def _copies(self) -> int:
        """How many neighbouring processes hold pieces of one model, and get the same batches."""
        return int(self.get_tp_size())

    @property
    def _shifts_labels(self) -> bool:
        config, generates = getattr(self.model, "config", None), hasattr(self.model, "generate")
        return bool(self._loss_shifts_labels or (generates and not getattr(config, "is_encoder_decoder", False)))

    def _adopt(self, loader: Loader) -> None:
        """Refuse a job that cannot be right, and give the loader this process's share and device."""
        if self.args.n_gpu > 1:
            raise UsageError(
                "DataParallel would part a batch's images from their rows: start a rank for each GPU with torchrun"
            )
        if self.args.auto_find_batch_size:
            raise UsageError("auto_find_batch_size cannot change a Loader: set its batch_size")
        if self.get_cp_size() > 1 or self.get_sp_size() > 1:
            raise UsageError(
                "context and sequence parallelism cut each row into pieces, which would part images from their tokens "
                "and let packed samples see one another: use FSDP or tensor parallelism"
            )
        split = getattr(getattr(self.model, "config", None), "distributed_config", None)
        if getattr(split, "pp_size", 1) > 1:
            raise UsageError("Trainer would take a pipeline's stages for copies of a model: use FSDP, or your own loop")
        stream_of(loader).place(self.args.process_index // self._copies, self.args.world_size // self._copies)
        offer_device(loader, self.args.device)

    def _inputs(self, batch: Any, loader: Loader) -> Inputs:
        """The batch that the loader gave last."""
        if not isinstance(batch, Mapping | Batch):
            raise UsageError(
                f"Trainer needs batches with named fields, not a {type(batch).__name__}: "
                "use loader.map(function) to make each a dict of the model's keywords"
            )
        inputs, stream = Inputs(batch if isinstance(batch, Mapping) else self._used_fields(batch)), stream_of(loader)
        inputs.is_filler, inputs.address, inputs.rows = stream.is_filler, stream.address, []
        if keys_of(batch):
            inputs.sample_keys, inputs.sample_sources = keys_of(batch), getattr(batch, "sample_sources", [])
        elif not stream.is_filler:
            inputs.sample_keys, inputs.sample_sources = list(stream.last.keys), list(stream.last.sources)
        if isinstance(batch, ModelBatch):
            inputs.rows = batch.rows
        return inputs

    def _used_fields(self, batch: Batch) -> dict[str, Any]:
        """A `Batch` has fields that no model takes. They are left out as a data set's unused columns are."""
        fields = batch.as_dict()
        self._set_signature_columns_if_needed()
        names = self._signature_columns
        used = {name: value for name, value in fields.items() if name in names or not self.args.remove_unused_columns}
        if any(fields.get(name) is not None and name not in used for name in ("images", "image")):
            raise UsageError(
                f"the model's forward does not name the images of a {type(batch).__name__}, so it would not get them: "
                "use the task wdspipe.ModelInputs, or rename them with loader.map(function)"
            )
        if fields.get("segment_ids") is not None and "segment_ids" not in names and "use_cache" in names:
            used.pop("attention_mask", None)  # With a mask or a cache, transformers ignores where positions restart.
            used |= {"use_cache": False, **self._kept_apart(fields["position_ids"])}
        return used

    def _kept_apart(self, positions: torch.Tensor) -> dict[str, Any]:
        """What else a transformers language model needs, for samples that share a row not to see one another."""
        config = getattr(self.model, "config", None)
        config = config.get_text_config() if isinstance(config, transformers.PreTrainedConfig) else None
        if "position_ids" not in self._signature_columns or recurrent_layers(config):
            raise UsageError(
                f"{type(self.model).__name__} cannot keep the samples of a row apart, as segments=True asks: "
                "leave that out, or give each sample a row with single=True"
            )
        return sample_bounds(positions.cpu().numpy()) if config and "flash" in str(config._attn_implementation) else {}

    def _learned_count(self, inputs: Inputs) -> int:
        return 0 if inputs.is_filler else learned_count(inputs, is_shifted=self._shifts_labels)

    def _weighted(self, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(compute_loss)
        def weighted(*arguments: Any, **options: Any) -> Any:
            loss, inputs = compute_loss(*arguments, **options), self._current
            if inputs is None or inputs.weight == 1:
                return loss
            return loss * inputs.weight if inputs.weight else loss.nan_to_num() * 0  # A mean of no tokens is NaN.

        return weighted


def _decoder_ids(labels: torch.Tensor, config: Any) -> torch.Tensor:
    ids = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return ids.masked_fill(ids == NO_LABEL, config.pad_token_id)


@contextmanager
def _changed(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
