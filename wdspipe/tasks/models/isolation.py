"""What a model needs to keep the samples of one row apart, which only its config can tell.

A type is listed here once `tools/sweep` has shown that its packed logits are those of each sample alone.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from wdspipe.errors import UsageError
from wdspipe.tasks.items import Ids, Layout, Rows
from wdspipe.tasks.models.batch import ModelBatch

PLAIN = {
    *("aria", "aya_vision", "cohere2_vision", "deepseek_vl", "exaone4_5", "gemma3", "gemma4", "gemma4_unified"),
    *("granite_docling", "hyperclovax_vision_v2", "idefics3", "internvl", "janus", "kimi_k25", "lfm2_vl", "lfm3_vl"),
    *("lighton_ocr", "llava", "llava_next", "llava_next_video", "llava_onevision", "llava_onevision1_5"),
    *("minicpm_ocr", "minicpmv4_6", "minimax_m3_vl", "mistral3", "molmo2", "muse_glimmer", "ovis2", "ovis2_5"),
    *("paligemma", "smolvlm", "video_llama_3", "vipllava"),
}
"""Models that find samples by their positions."""

WITH_AXES = {
    *("cosmos3_omni", "glm46v", "glm4v", "glm4v_moe", "glm_ocr", "glmga", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
}
"""Those that also take each token's time, height and width."""

LANGUAGE_MODELS = {
    *("cohere2", "deepseek_v3", "exaone4", "gemma", "gemma2", "granite", "hyperclovax", "lfm2", "lfm3", "llama"),
    *("ministral3", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
}
"""A model such as LLaVA can be built on any language model. These are proven, besides those of the types above."""

_BOUNDS_REACH_TOWER = {"kimi_k25", "llava", "minimax_m3_vl", "clip_vision_model"}
"""Models and vision towers in which the ends of the text's samples would reach the tower's flash attention too."""

_ATTENTION = {"full_attention", "sliding_attention"}
_KERNELS = {"conv": ["causal-conv1d"], "linear_attention": ["causal-conv1d", "flash-linear-attention"]}
"""For each kind of layer that has a memory, the packages that can clear it where a sample ends."""

_FLASH_PACKAGES = ("flash_attn", "flash_attn_interface", "kernels")


class CannotPackError(Exception):
    """Says why samples might not stay apart, and what would help."""


@dataclass(frozen=True, kw_only=True)
class Isolation:
    """How one model's packed batches are made.

    Attributes:
        has_axes: positions are `[4, rows, tokens]`.
        gap: the padding tokens between two samples. With one, a token's position is its column, and only the
            gaps' positions tell samples apart. Gemma needs that: its sliding layers look up by position, in a table
            that is by column, which tokens are of one image and may attend both ways.
        is_recurrent: some layers carry a state from token to token, and must be told each token's sample.
        bounds_reach_tower: flash attention must find the samples by their positions alone.
        joins_rows: a batch's rows are laid end to end as one, since the kernels keep samples apart only then.
    """

    has_axes: bool = False
    gap: int = 0
    is_recurrent: bool = False
    bounds_reach_tower: bool = False
    joins_rows: bool = False

    def layout(self, rows: Rows) -> Layout:
        return Layout([[item for row in rows for item in row]] if self.joins_rows else rows, gap=self.gap)

    def inputs(self, layout: Layout, first_position: int) -> dict[str, Any]:
        """What keeps the samples of a row apart. A row's padding counts as one more sample.

        transformers finds samples by positions that start again, but only if it has neither a mask nor a cache.
        Flash attention does so only in a batch of one row, so it is also told where they end.
        """
        if self.gap:
            return {"position_ids": torch.arange(layout.width) * layout.mask(), "use_cache": False}
        positions = layout.positions().numpy()
        for line, row in zip(positions, layout.placed, strict=True):
            used = row[-1][2]
            line[used:] = np.arange(layout.width - used)
        inputs = {"position_ids": torch.from_numpy(positions + first_position), "use_cache": False}
        if self.is_recurrent:
            inputs["seq_idx"] = (layout.segments() - 1).int()
        elif self.bounds_reach_tower and len(positions) == 1:
            return inputs
        return inputs | sample_bounds(positions)


def sample_bounds(positions: Ids) -> dict[str, Any]:
    """Where samples end, for flash attention. Each begins at a position of 0."""
    bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    ends, longest = torch.from_numpy(bounds), int(np.diff(bounds).max())
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}


def recurrent_layers(text_config: Any) -> set[str]:
    """A language model's types of layer that are not attention, and so may carry a state from sample to sample."""
    return set(getattr(text_config, "layer_types", None) or ()) - _ATTENTION


def with_three_axes(batch: ModelBatch) -> torch.Tensor:
    """`[4, rows, tokens]`: the plain positions, which keep samples apart, then time, height and width.

    An image's tokens all stand at one time, and the text after a medium goes on from its greatest position.
    """
    positions = np.repeat(batch["position_ids"].numpy()[None], 4, axis=0)
    for row, samples in enumerate(batch.rows):
        for sample in samples:
            axes = positions[1:, row, sample.start : sample.end]
            for image in sample.images:
                columns, rows = image.tiling.grid
                for offset, moments in image.tiling.moments:
                    places = np.indices((len(moments), rows, columns)).reshape(3, -1)
                    places[0] = np.take(moments, places[0])
                    start, count = image.start + offset, places.shape[1]
                    axes[:, start : start + count] = axes[0, start] + places
                    axes[:, start + count :] -= count - places.max() - 1
    return torch.from_numpy(positions)


def config_of(model: Any, tokenizer: Any) -> Any:
    """That of a model, which may be wrapped or be a config already. Without one, the tokenizer's neighbour, or None."""
    from transformers import AutoConfig, PreTrainedConfig

    if model is None:
        try:  # Loading the tokenizer has fetched it.
            return AutoConfig.from_pretrained(tokenizer.name_or_path, local_files_only=True, trust_remote_code=False)
        except Exception:  # It is absent, or needs its own code or a library, or fails its checks.
            return None
    for candidate in model, getattr(model, "config", None), getattr(getattr(model, "module", None), "config", None):
        if isinstance(candidate, PreTrainedConfig):
            return candidate
    raise UsageError(f"model must be a transformers model or its config, not {model!r:.80}")


def isolation_of(config: Any) -> Isolation:
    """Raises `CannotPackError` unless the model is known to keep samples apart here."""
    if config is None:
        raise CannotPackError("no config could be read beside the processor, to tell what the model needs: give model=")
    kind, text = config.model_type, config.get_text_config()
    proven = PLAIN | WITH_AXES
    if kind not in proven or not type(config).__module__.startswith("transformers."):
        raise CannotPackError(f"{type(config).__name__}'s model is not known to keep them apart")
    if text.model_type not in LANGUAGE_MODELS and text.model_type.removesuffix("_text") not in proven:
        raise CannotPackError(f"the language model, {text.model_type}, is not known to keep them apart")
    if not getattr(text, "is_causal", True):
        raise CannotPackError("the language model attends both ways, across the whole row")
    layers = recurrent_layers(text)
    for layer in sorted(layers):
        if layer not in _KERNELS:
            raise CannotPackError(f"the model's {layer} layers are not known to keep them apart")
        if lacking := [package for package in _KERNELS[layer] if not has_kernel(package)]:
            raise CannotPackError(f"the model's {layer} layers need a GPU with {' and '.join(lacking)} for that")
    tower = getattr(getattr(config, "vision_config", None), "model_type", None)
    reaches_tower = not _BOUNDS_REACH_TOWER.isdisjoint([kind, tower])
    needs_one_row = reaches_tower and _may_use_flash(text)
    if layers and needs_one_row:
        raise CannotPackError(
            "what the model's recurrent layers need would mislead its tower's flash attention: use sdpa"
        )
    images_both_ways = kind == "gemma3" or getattr(text, "use_bidirectional_attention", None) == "vision"
    return Isolation(
        has_axes=kind in WITH_AXES,
        gap=int(images_both_ways),
        is_recurrent=bool(layers),
        bounds_reach_tower=reaches_tower,
        joins_rows=bool(layers) or needs_one_row,
    )


def has_kernel(package: str) -> bool:
    from transformers.utils import import_utils

    return bool(getattr(import_utils, f"is_{package.replace('-', '_')}_available")())


def _may_use_flash(config: Any) -> bool:
    """A config names its attention only once a model has been made of it."""
    if attention := config._attn_implementation:
        return "flash" in attention
    return torch.cuda.is_available() and any(map(find_spec, _FLASH_PACKAGES))
