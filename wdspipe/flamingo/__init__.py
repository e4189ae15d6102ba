"""`get_data` for CoVLM's and OpenFlamingo's trainers, and stages for a hand-built pipeline: `docs/moving.md`."""

from wdspipe.flamingo.data import get_data, get_dataset_fn
from wdspipe.flamingo.epochs import DataInfo, SharedEpoch
from wdspipe.flamingo.packer import ConcatDataset, collate
from wdspipe.flamingo.samples import decode, log_and_continue, tokenize
from wdspipe.flamingo.shards import ResampledShards, ResampledShards2
from wdspipe.flamingo.tars import group_by_keys_nothrow, tarfile_to_samples_nothrow

__all__ = [
    "ConcatDataset",
    "DataInfo",
    "ResampledShards",
    "ResampledShards2",
    "SharedEpoch",
    "collate",
    "decode",
    "get_data",
    "get_dataset_fn",
    "group_by_keys_nothrow",
    "log_and_continue",
    "tarfile_to_samples_nothrow",
    "tokenize",
]
