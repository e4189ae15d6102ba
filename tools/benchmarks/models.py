"""`ModelInputs` against a `DataLoader` that calls transformers' processors, on COCO's photos with two workers.

Each contestant makes one whole pass, start included, and ends with float32 pixels in the trainer's process. The
rivals get their samples from memory, and do not pack. The torchvision processors run where torchvision imports.
Qwen2-VL's image settings are the published ones, with SmolVLM's tokenizer standing in for its own.
"""

import io
import json
import os
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

import wdspipe
from tools.benchmarks.harness import Bench, rate, warm

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROW_TOKENS, WORKERS, ROWS = 4096, 2, 2
QUESTION = "Describe the image."
SAMPLES = {"Qwen2-VL": (2048, 512, 1024), "SmolVLM": (512, 64, 192)}
"""In a pass of wdspipe, the PIL processor and the torchvision one: some ten seconds each."""

CONFIGS = {"Qwen2-VL": hf.Qwen2VLConfig, "SmolVLM": hf.Idefics3Config}

Samples = list[dict[str, Any]]


def run(bench: Bench) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    photos = captioned_photos(bench.data / "coco-tiny")
    backends = {"PIL": "Pil", "torchvision": ""} if hf.utils.is_torchvision_available() else {"PIL": "Pil"}
    for title, make, call, batch_size in ("Qwen2-VL", qwen, call_qwen, 16), ("SmolVLM", smolvlm, call_smolvlm, 8):
        ours, *theirs = SAMPLES[title]
        runners = {
            f"DataLoader, {name} processor": rate(
                partial(plain, partial(call, make(suffix)), list(islice(cycle(photos), count)), batch_size)
            )
            for (name, suffix), count in zip(backends.items(), theirs, strict=False)
        }
        processor = make("Pil")
        shards = shards_of(bench.scratch / f"captions-{ours}", photos, ours)
        task = wdspipe.ModelInputs(processor, ROW_TOKENS, model=CONFIGS[title]())
        lengths: list[list[int]] = []
        runners["wdspipe"] = rate(partial(packed, task, shards, lengths))
        bench.race(f"{title}'s inputs", "samples/s", runners)

        used = sum(map(sum, lengths))
        made = sum(max(rows) * len(rows) for rows in lengths)
        bench.note(f"{title}: padding, to the longer of a batch's {ROWS} rows", 100 - 100 * used / made, "%")
        room = ROW_TOKENS * sum(map(len, lengths))
        bench.note(f"{title}: padding, were every row padded to {ROW_TOKENS:,}", 100 - 100 * used / room, "%")
        bench.note(f"{title}: mean distance from exact pixels", distance(processor, photos[:8]), "levels of 255")


def smolvlm(suffix: str) -> Any:
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor = getattr(hf, f"Idefics3ImageProcessor{suffix}").from_pretrained(SMOLVLM)
    return processor


def qwen(suffix: str) -> Any:
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLVLM)
    tokenizer.add_tokens(["<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>"], special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    return tokenizer, getattr(hf, f"Qwen2VLImageProcessor{suffix}")(min_pixels=3136, max_pixels=12845056)


def call_smolvlm(processor: Any, images: list[Image.Image], chats: list[Any]) -> Any:
    texts = processor.apply_chat_template(chats)
    batch = processor([[image] for image in images], texts, padding=True, return_tensors="pt")
    del batch["pixel_attention_mask"]  # It is large, and the model does without.
    return batch


def call_qwen(pair: Any, images: list[Image.Image], chats: list[Any]) -> Any:
    """What `Qwen2VLProcessor` does, which cannot be built without torchvision."""
    tokenizer, image_processor = pair
    pixels = image_processor(images, return_tensors="pt")
    counts = (pixels["image_grid_thw"].prod(1) // 4).tolist()
    texts = zip(tokenizer.apply_chat_template(chats, tokenize=False), counts, strict=True)
    filled = [text.replace("<|image_pad|>", "<|image_pad|>" * count) for text, count in texts]
    return {**pixels, **tokenizer(filled, padding=True, return_tensors="pt")}


def plain(call: Callable[..., Any], samples: Samples, batch_size: int) -> int:
    def collate(some: Samples) -> dict[str, torch.Tensor]:
        asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        chats = [[asked, {"role": "assistant", "content": [{"type": "text", "text": one["txt"]}]}] for one in some]
        return dict(call([Image.open(io.BytesIO(one["jpg"])).convert("RGB") for one in some], chats))

    loader = torch.utils.data.DataLoader(samples, batch_size, num_workers=WORKERS, collate_fn=collate)
    return sum(len(batch["input_ids"]) for batch in loader)


def packed(task: wdspipe.ModelInputs, shards: Path, lengths: list[list[int]]) -> int:
    """Adds the lengths of each batch's rows to `lengths`."""
    count = 0
    for batch in wdspipe.Loader(shards, task, batch_size=ROWS, num_workers=WORKERS):
        lengths.append([row[-1].end for row in batch.rows])
        count += len(batch.sample_keys)
    return count


def distance(processor: Any, samples: Samples) -> float:
    def frames(task: wdspipe.ModelInputs) -> Any:
        rng = np.random.default_rng(0)
        batch = task.finish(task.collate([[task.load(task.prepare({"__key__": "", **one}, rng))] for one in samples]))
        return batch["pixel_values"] * 255 * float(np.mean(batch.family.vision.normalization.std))

    ours, exact = (
        frames(wdspipe.ModelInputs(processor, ROW_TOKENS, pack=False, exact=exact)) for exact in (False, True)
    )
    return float((ours - exact).abs().mean())


def captioned_photos(coco: Path) -> Samples:
    photos = []
    for split in ("train2017", "val2017"):
        listed = json.loads((coco / "annotations" / f"captions_{split}.json").read_text())
        images = {image["id"]: (coco / split / image["file_name"]).read_bytes() for image in listed["images"]}
        photos += [{"jpg": images[each["image_id"]], "txt": each["caption"]} for each in listed["annotations"]]
    return [photos[at] for at in np.random.default_rng(0).permutation(len(photos))]


def shards_of(folder: Path, samples: Samples, count: int) -> Path:
    with wdspipe.Writer(folder, shard_samples=256, overwrite=True) as writer:
        for sample in islice(cycle(samples), count):
            writer.write(sample)
    warm(folder)
    return folder
