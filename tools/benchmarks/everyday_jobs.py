"""Python programs for `everything`: wdspipe's calls, and their rivals on webdataset, `DataLoader` and transformers."""

import base64
import io
import json
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
import transformers as hf
import webdataset as wds
from PIL import Image
from transformers.video_utils import read_video_pyav

import wdspipe
from tools.benchmarks import by_hand
from tools.benchmarks.models import QUESTION, SMOLVLM, call_qwen, qwen
from tools.benchmarks.plain_work import to_tensor, tokenizer
from wdspipe.samples import markers

Job = Callable[[str, str], object]
"""Takes its source, and a path at which it may write."""

DETECTOR = "google/owlvit-base-patch32"
BATCH, WORKERS, LENGTH = 8, 2, 2048


@cache
def processor() -> Any:
    return qwen("Pil")


@cache
def flamingo() -> Any:
    tokens = {"additional_special_tokens": ["<|endofchunk|>", "<image>"], "pad_token": "<PAD>"}
    (made := hf.AutoTokenizer.from_pretrained("openai-community/gpt2")).add_special_tokens(tokens)
    return made


def loading(task: Callable[[], wdspipe.Task[Any, Any]]) -> Job:
    """One pass of a `Loader`."""

    def job(source: str, out: str) -> None:
        loader = wdspipe.Loader(source, task(), batch_size=BATCH, num_workers=WORKERS)
        assert sum(1 for _ in loader) and not loader.stats()["skipped"], loader.stats()["skipped"]

    return job


def plain(collate: Callable[[list[Any]], Any], keep: Callable[[Any], bool] = bool) -> Job:
    """One pass of a `DataLoader` that does all its work on a list of raw samples, and does not pack."""

    def job(source: str, out: str) -> None:
        data = _Parquet(source) if source.endswith("parquet") else streamed(source).select(keep).shuffle(1000)
        assert sum(1 for _ in torch.utils.data.DataLoader(data, BATCH, num_workers=WORKERS, collate_fn=collate))

    return job


def streamed(source: str) -> Any:
    folder = source.replace("selection", "shards").rstrip("/")
    return wds.WebDataset(folder + "/shard-00000{0,1}.tar", shardshuffle=False)


class _Parquet(torch.utils.data.IterableDataset[Any]):
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def __iter__(self) -> Any:
        for group in pq.ParquetFile(f"{self.folder}/{torch.utils.data.get_worker_info().id}.parquet").iter_batches(100):
            yield from ({**row, "txt": row["caption"].encode()} for row in group.to_pylist())


def pixels(samples: list[Any]) -> torch.Tensor:
    images = [by_hand.opened(sample) for sample in samples]
    for image in images:
        image.draft("RGB", (224, 224))
    return torch.stack(list(map(to_tensor, images)))


def tokens(samples: list[Any], text: Callable[[Any], str] = lambda sample: sample["txt"].decode()) -> Any:
    return dict(tokenizer()(list(map(text, samples)), padding=True, return_tensors="pt"))


def captioned(samples: list[Any]) -> Any:
    return pixels(samples), tokens(samples)


def boxed(samples: list[Any]) -> Any:
    def marked(sample: Any) -> str:
        return sample["txt"].decode() + markers.BOX * len(pickle.loads(sample["spans.pyd"]))

    boxes = np.concatenate([pickle.loads(sample["boxes.pyd"]) for sample in samples])
    return pixels(samples), tokens(samples, marked), torch.from_numpy(boxes)


def related(samples: list[Any]) -> Any:
    def text(sample: Any) -> str:
        (_, subject), (_, other), predicate = pickle.loads(sample["data.pyd"])
        return f"Question: What links {subject} to {other}? Answer: {subject} is {predicate} {other}."

    return pixels(samples), tokens(samples, text)


def spoken(samples: list[Any]) -> Any:
    def text(sample: Any) -> str:
        return "\n".join(f"{turn['role']}: {turn['content'][-1]['text']}" for turn in _turns(sample))

    return pixels(samples), tokens(samples, text)


def woven(samples: list[Any]) -> Any:
    documents = [json.loads(sample["json"]) for sample in samples]
    images = [{"jpg": base64.b64decode(image["image_base64"])} for each in documents for image in each["image_info"]]
    return pixels(images), tokens(documents, lambda each: " ".join(each["text_list"]))


def processed(samples: list[Any]) -> Any:
    images = [by_hand.opened(sample).convert("RGB") for sample in samples]
    return call_qwen(processor(), images, list(map(_turns, samples)))


def filmed(samples: list[Any]) -> Any:
    """Two frames a second by transformers' reader, and what Qwen's video processor, which needs torchvision, does."""

    def frames(sample: Any) -> torch.Tensor:
        taken, _ = read_video_pyav(
            io.BytesIO(sample["mp4"]), lambda metadata: np.arange(0, metadata.total_num_frames, 15)
        )
        planes = torch.from_numpy(taken).permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(planes, (364, 644), mode="bicubic", antialias=True)
        return resized.float().sub_(127).div_(64)

    return torch.cat(list(map(frames, samples))), tokens(samples)


def _turns(sample: Any) -> list[Any]:
    if "txt" not in sample:
        return json.loads(sample["json"])["messages"]
    boxes = (1000 * pickle.loads(sample["boxes.pyd"])).astype(int).tolist() if "boxes.pyd" in sample else ""
    answer = {"role": "assistant", "content": [{"type": "text", "text": f"{sample['txt'].decode()}{boxes}"}]}
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}, answer]


def rewrite(make_writer: Callable[[str], Any]) -> Job:
    """Store images, captions and arrays of boxes."""

    def job(source: str, out: str) -> None:
        with make_writer(out) as writer:
            for sample in wdspipe.read(source):
                arrays = {name: pickle.loads(sample[name]) for name in ("boxes.pyd", "spans.pyd")}
                writer.write({"__key__": sample.key, "jpg": sample["jpg"], "txt": sample["txt"], **arrays})

    return job


def to_datasets(source: str, out: str) -> None:
    import datasets

    rows = [{"image": sample["jpg"], "messages": _turns(sample)} for sample in streamed(source)]
    datasets.Dataset.from_list(rows)


def token_counts(source: str, out: str) -> None:
    made = hf.AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")
    print(sum(len(made(sample["txt"].decode())["input_ids"]) for sample in streamed(source)))


def first_rows(source: str, out: str) -> None:
    """Sixteen samples, which fill the four rows of `preview`, with a picture of the tiles that the model gets."""
    made, sheet = hf.AutoProcessor.from_pretrained(SMOLVLM), Image.new("RGB", (17 * 96, 16 * 96))
    for row, sample in zip(range(16), streamed(source), strict=False):
        inputs = made([by_hand.opened(sample).convert("RGB")], made.apply_chat_template(_turns(sample)))
        print(made.decode(inputs["input_ids"][0]))
        for column, tile in enumerate(np.asarray(inputs["pixel_values"][0])):
            pixels = (tile.transpose(1, 2, 0) * 127.5 + 127.5).astype(np.uint8)
            sheet.paste(Image.fromarray(pixels).resize((96, 96)), (column * 96, row * 96))
    sheet.save(f"{out}.png")


def train(source: str, out: str) -> None:
    """One epoch. A row holds about two samples, so a step has about as many as its rival's."""
    made, model = _small_model(source)
    loader = wdspipe.Loader(
        source, wdspipe.ModelInputs(made, 160, model=model), batch_size=BATCH // 2, num_workers=WORKERS
    )
    wdspipe.Trainer(model, _arguments(out), train_dataset=loader).train()


def train_plainly(source: str, out: str) -> None:
    made, model = _small_model(source)

    def collate(samples: list[Any]) -> Any:
        images = [[by_hand.opened(sample).convert("RGB")] for sample in samples]
        batch = made(images, made.apply_chat_template(list(map(_turns, samples))), padding=True, return_tensors="pt")
        is_hidden = (batch["attention_mask"] == 0) | (batch["input_ids"] == made.image_token_id)
        return {**batch, "labels": batch["input_ids"].masked_fill(is_hidden, -100)}

    loading = {"per_device_train_batch_size": BATCH, "dataloader_num_workers": WORKERS, "remove_unused_columns": False}
    hf.Trainer(model, _arguments(out, **loading), collate, [members for _, members in by_hand.samples(source)]).train()


def _arguments(out: str, **options: Any) -> Any:
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    return hf.TrainingArguments(out, num_train_epochs=1, **quiet, **options)


def _small_model(source: str) -> tuple[Any, Any]:
    folder = Path(source).with_name("model")
    return hf.AutoProcessor.from_pretrained(folder), hf.AutoModelForImageTextToText.from_pretrained(folder)


@torch.no_grad()
def generate(source: str, out: str) -> None:
    made, model = _small_model(source)
    for samples in streamed(source).batched(BATCH, collation_fn=list):
        images = [[by_hand.opened(sample).convert("RGB")] for sample in samples]
        texts = made.apply_chat_template([_turns(sample)[:1] for sample in samples])
        print(made.batch_decode(model.generate(**made(images, texts, return_tensors="pt"), max_new_tokens=8)))


@torch.no_grad()
def detect(source: str, out: str) -> None:
    made, model = hf.AutoProcessor.from_pretrained(DETECTOR), hf.OwlViTForObjectDetection.from_pretrained(DETECTOR)
    for _, sample in by_hand.samples(source):
        image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
        print(model(**made(image, [sample["txt"].decode().split()[:3]], return_tensors="pt")).pred_boxes.shape)
