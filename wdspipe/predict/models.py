"""A model by its name, a checkpoint or a LoRA adapter. Its own code is never run."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wdspipe.errors import UsageError, not_loaded, require
from wdspipe.samples.box_styles import ALL_STYLES

logger = logging.getLogger("wdspipe")

_ADAPTER = "adapter_config.json"
_PROCESSOR = ("processor_config.json", "preprocessor_config.json")
_DECISIVE = ("*.safetensors", "*_model*.bin", "*config.json", "tokenizer.*", "chat_template.*")
_TRAINER_STATE = "wdspipe_state.json"
_WORDING = ("system", "box_style", "grounding", "prompts", "video", "overflow")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def resolved(name: str) -> str:
    """A training run's folder stands for its last whole checkpoint, unless it holds a model itself."""
    folder = Path(name)
    if not folder.is_dir() or (folder / "config.json").exists() or (folder / _ADAPTER).exists():
        return name
    whole = (path.parent for path in folder.glob("*/trainer_state.json"))
    steps = {int(match[1]): path for path in whole if (match := _CHECKPOINT.fullmatch(path.name))}
    if not steps:
        raise UsageError(f"{name} holds no model, adapter or checkpoint")
    return str(steps[max(steps)])


def processor_of(name: str) -> str:
    """Where the model's processor is: beside it, or beside an adapter's base."""
    folder = _folder_of(name)
    if any((folder / file).exists() for file in _PROCESSOR):
        return name
    if base := _base_of(folder):
        return processor_of(base)
    raise UsageError(f"{name} holds no processor: name the one that it was trained with, with --processor")


def trained_options(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` options, and for the rest those with which `Trainer`'s checkpoint says that samples were worded."""
    try:
        (state, *_) = json.loads(Path(name, _TRAINER_STATE).read_bytes())["states"]
        uses = [source["about"]["use"]["task settings"] for source in state["sources"]]
    except (OSError, ValueError, KeyError, TypeError):  # It was saved in some other way.
        return dict(given)
    options = dict(given)
    for option in [option for option in _WORDING if option not in given]:
        values = [use.get(option) for use in uses if "chat_template" in use]
        if any(value != values[0] for value in values):
            logger.warning("%s was trained with several values of %s: choose one with --set", name, option)
        elif values and values[0] is not None:
            options[option] = values[0]
    if "grounding" not in given and len(forms := options.pop("grounding", ())) == 1:
        (options["grounding"],) = forms
    if "video" not in given and "video" in options:
        options["video"] = dict(zip(("fps", "max_frames"), options["video"], strict=True))
    if "box_style" not in given and (style := options.get("box_style")) not in (None, *ALL_STYLES):
        raise UsageError(f"{name} was trained with your box style {style}: name it with --set box_style=module:Class")
    return options


def version_of(name: str) -> object:
    """What tells a model from another: its commit on the hub, or its files' sizes and some bytes from all over them."""
    folder = _folder_of(name)
    files = sorted({path for pattern in _DECISIVE for path in folder.glob(pattern)})
    own = [(path.name, _pieces(path)) for path in files] if Path(name).is_dir() else folder.name
    base = _base_of(folder)
    return own, base and version_of(base)


def load_model(name: str, device: str | None) -> Any:
    """On a GPU if there is one, in the precision that it was saved in. A CPU gets float32."""
    import torch
    from transformers import AutoModelForImageTextToText

    if (Path(name) / _ADAPTER).exists():
        require("peft", extra="lora", purpose="a LoRA adapter")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        dtype = torch.float32 if device == "cpu" else "auto"
        model: Any = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        return model.to(device).eval()
    except Exception as error:  # The hub's client fails with its HTTP library's types.
        raise not_loaded(f"the model {name}", error) from None


def _folder_of(name: str) -> Path:
    """For a name on the hub, the folder in its cache that is called after the latest commit, and has the settings."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", _ADAPTER, *_PROCESSOR]))
    except Exception as error:
        raise not_loaded(f"{name} is no folder, and as a name on the hub it", error) from None


def _base_of(folder: Path) -> str | None:
    if not (folder / _ADAPTER).exists():
        return None
    base: str | None = json.loads((folder / _ADAPTER).read_bytes()).get("base_model_name_or_path")
    return base


def _pieces(path: Path, count: int = 1024, size: int = 1024) -> int:
    from xxhash import xxh3_64

    length = path.stat().st_size
    digest = xxh3_64(b"%d" % length)
    with path.open("rb") as file:
        for start in range(0, length, max(length // count, size)):
            file.seek(start)
            digest.update(file.read(size))
    return digest.intdigest()
