"""`predict`: the functions that `map` calls to get a model's answers, or its loss."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from wdspipe.curate.predictions import Reply, marked_image, questions_of, regions_in, style_named
from wdspipe.errors import Skip, UsageError
from wdspipe.inspect.training import load_processor
from wdspipe.media.geometry import View
from wdspipe.predict.models import load_model, version_of
from wdspipe.samples.sample import Sample
from wdspipe.shards.mapping import digest_of
from wdspipe.tasks.items import NO_LABEL, Tokenized
from wdspipe.tasks.models.checking import check_packing
from wdspipe.tasks.models.task import ModelInputs
from wdspipe.tasks.options import build_task
from wdspipe.tasks.packing import pack_all


class _Question(NamedTuple):
    """`item` is loaded. `view` is that of the image which an answer's marks lie on, if there is one."""

    phrase: str | None
    item: Tokenized
    image: int
    view: View | None


@dataclass(kw_only=True)
class Predictor(ABC):
    """The model is loaded at the first call. `options` are those of `ModelInputs`."""

    model_name: str
    processor_name: str
    max_length: int = 4096
    options: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None
    batch_size: int = 8
    max_new_tokens: int = 256
    generates: ClassVar[bool]

    def __post_init__(self) -> None:
        if refused := {"augment", "negatives", "generate", "model"} & self.options.keys():
            raise UsageError(f"predict takes no --set {min(refused)}")
        self.form = self.options.get("grounding", "caption")
        if not isinstance(self.form, str):
            raise UsageError("predict asks one form of question, as in --set grounding=refer")

    def fingerprint(self) -> str:
        """The device and the batch size may change from one try to the next."""
        names = version_of(self.model_name), version_of(self.processor_name)
        return digest_of(self.generates, names, self.max_length, sorted(self.options.items()), self.max_new_tokens)

    @cached_property
    def model(self) -> Any:
        return load_model(self.model_name, self.device)

    @cached_property
    def processor(self) -> Any:
        return load_processor(self.processor_name)

    @cached_property
    def task(self) -> Any:
        options = dict(self.options)
        if isinstance(options.get("box_style"), str):
            options["box_style"] = style_named(options["box_style"])
        given = {"model": self.model, "generate": self.generates}
        task: Any = build_task(ModelInputs, (self.processor, self.max_length), given, options, "--set")
        check_packing(self.model, task)
        return task

    def __call__(self, samples: Sequence[Sample]) -> list[Any]:
        asked = list(map(self._attempt, samples))
        questions = [question for own in asked if not isinstance(own, Skip) for question in own]
        buckets: dict[Any, list[int]] = defaultdict(list)
        for number, question in enumerate(questions):
            buckets[self.task.bucket(question.item)].append(number)
        results: dict[int, Any] = {}
        with torch.inference_mode():
            for numbers in buckets.values():
                for group in self._groups([questions[number].item for number in numbers]):
                    own = [numbers[at] for at in group]
                    results.update(zip(own, self._run([questions[number] for number in own]), strict=True))
        in_order = (results[number] for number in range(len(questions)))
        return [own if isinstance(own, Skip) else self._columns([next(in_order) for _ in own]) for own in asked]

    def _attempt(self, sample: Sample) -> list[_Question] | Skip:
        try:
            return self._questions(sample)
        except Skip as skip:
            return skip.with_traceback(None)  # Or a cycle would hold the samples.

    def _questions(self, sample: Sample) -> list[_Question]:
        """Draws depend on the key alone, so that a selection's samples get the questions that they had in the set."""
        rng = np.random.default_rng(xxh3_64_intdigest(ascii(sample.key).encode()))
        questions, image = [], marked_image(sample)
        for phrase, about_it in questions_of(sample, self.form):
            item = self.task.prepare(about_it, rng)
            stills = [plan for plan, placed in zip(item.plans, item.images, strict=True) if not placed.tiling.times]
            questions.append(
                _Question(phrase, self.task.load(item), image, stills[image].region_view if stills else None)
            )
        return questions

    def _batch(self, rows: list[list[Tokenized]]) -> Any:
        return self.task.finish(self.task.collate(rows)).to(self.model.device, self.model.dtype)

    @abstractmethod
    def _groups(self, items: list[Tokenized]) -> Iterator[list[int]]:
        """Which of them go through the model together."""

    @abstractmethod
    def _run(self, questions: list[_Question]) -> list[Any]: ...

    @abstractmethod
    def _columns(self, results: list[Any]) -> dict[str, Any]:
        """A sample's row, from the results of its questions."""


class Answers(Predictor):
    """Greedy generation. A penalty on repeats would count the padding, so that an answer depended on its batch."""

    generates = True

    @cached_property
    def _ends(self) -> list[int]:
        """The model's own end tokens, and the one that its template ends an answer with."""
        trial, own = self.task.trial(), self.model.generation_config.eos_token_id
        return [int(trial.ids[trial.learned][-1]), *([own] if isinstance(own, int) else own or ())]

    def _groups(self, items: list[Tokenized]) -> Iterator[list[int]]:
        order = sorted(range(len(items)), key=lambda at: len(items[at].ids))
        return (order[first : first + self.batch_size] for first in range(0, len(order), self.batch_size))

    def _run(self, questions: list[_Question]) -> list[Reply]:
        batch = self._batch([[question.item] for question in questions])
        vocabulary = batch.family.vocabulary
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        limits = {"max_new_tokens": self.max_new_tokens, "eos_token_id": self._ends, "pad_token_id": vocabulary.pad}
        generated = self.model.generate(**batch, **greedy, **limits, use_cache=True)
        start = 1 if batch.family.has_decoder else batch["input_ids"].shape[1]
        replies = []
        for question, ids in zip(questions, generated[:, start:].tolist(), strict=True):
            end = next((at for at, token in enumerate(ids) if token in self._ends), len(ids))
            text = vocabulary.tokenizer.decode(ids[:end]).removeprefix(vocabulary.bos_text).strip()
            regions = regions_in(text, self.task.box_style, question.view, question.image) if question.view else []
            replies.append(Reply(text, question.phrase, regions, is_cut=end == len(ids)))
        return replies

    def _columns(self, results: list[Reply]) -> dict[str, Any]:
        text = "\n".join(reply.text for reply in results)
        return {"text": text, "form": self.form, "replies": [reply.to_json() for reply in results]}


class Losses(Predictor):
    """The mean over a sample's learned tokens. The model gets one packed row at a time, as its logits are large."""

    generates = False

    def _groups(self, items: list[Tokenized]) -> Iterator[list[int]]:
        task = self.task
        if task.max_length is None:
            return ([at] for at in range(len(items)))
        lengths, costs = list(map(task.length, items)), list(map(task.cost, items))
        return iter(pack_all(lengths, task.max_length, costs, task.max_cost))

    def _run(self, questions: list[_Question]) -> list[tuple[float, int]]:
        batch = self._batch([[question.item for question in questions]])
        if batch.family.has_decoder:  # It makes its inputs of the labels, which shifts them.
            return [_summed_loss(self.model(**batch).logits[0], batch["labels"][0])]
        labels = batch.pop("labels")[0]
        logits = self.model(**batch).logits[0]
        return [_summed_loss(logits[one.start : one.end - 1], labels[one.start + 1 : one.end]) for one in batch.rows[0]]

    def _columns(self, results: list[tuple[float, int]]) -> dict[str, Any]:
        losses, counts = zip(*results, strict=True)
        return {"loss": sum(losses) / sum(counts), "loss_tokens": sum(counts)}


def _summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> tuple[float, int]:
    learned = labels != NO_LABEL
    loss = torch.nn.functional.cross_entropy(logits[learned].float(), labels[learned], reduction="sum")
    return float(loss), int(learned.sum())
