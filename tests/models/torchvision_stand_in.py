"""The little of torchvision that transformers' video processors call, so that they run where it is not installed.

Its wheels are tied to one build of torch. Frames are chosen, and ids made, by transformers' own code.
"""

import enum
import sys

import numpy as np
import torch

InterpolationMode = enum.Enum("InterpolationMode", "NEAREST NEAREST_EXACT BILINEAR BICUBIC BOX HAMMING LANCZOS")


def resize(pixels, size, interpolation=None, antialias=True):
    mode = "bilinear" if interpolation is InterpolationMode.BILINEAR else "bicubic"
    planes = pixels.reshape(-1, *pixels.shape[-3:])
    planes = torch.nn.functional.interpolate(planes, size, mode=mode, antialias=antialias)
    return planes.reshape(*pixels.shape[:-2], *size)


def normalize(pixels, mean, std, inplace=False):
    return (pixels - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


def grayscale_to_rgb(pixels):
    assert pixels.shape[-3] == 3
    return pixels


def pad(pixels, padding, fill=0):
    left, top, right, bottom = padding
    return torch.nn.functional.pad(pixels, (left, right, top, bottom), value=np.mean(fill))


def crop(pixels, top, left, height, width):
    return pixels[..., top : top + height, left : left + width]


def pil_to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def register():
    """Under every name by which it is imported."""
    this = sys.modules[__name__]
    this.transforms = this.v2 = this.functional = this.io = this
    for name in "transforms", "transforms.functional", "transforms.v2", "transforms.v2.functional", "io":
        sys.modules[f"{__name__}.{name}"] = this


if __name__ == "torchvision":
    register()
