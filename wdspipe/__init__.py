"""Images, captions and boxes to WebDataset shards, and shards to packed training batches.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that reading and converting shards
never loads torch.
"""

import lazy_loader

from wdspipe.display import Displayed

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _draw(value: object) -> str | None:
    from wdspipe.inspect.preview.page import fragment

    return fragment(value)


Displayed._draw = _draw
