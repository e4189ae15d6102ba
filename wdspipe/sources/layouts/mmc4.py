"""MMC4's documents, stored as OpenFlamingo's shards have them: one `json`, with the images inside it."""

import json
from base64 import b64encode
from collections.abc import Iterator

from wdspipe.errors import BadSample
from wdspipe.media.decoding import read_header
from wdspipe.sources.base import Record
from wdspipe.sources.layout import RowLayout, text_of
from wdspipe.sources.parsing.json_files import TableRow


class Mmc4(RowLayout):
    name = "mmc4"

    def fits(self) -> bool:
        return self.first_row.keys() >= {"text_list", "image_info"}

    def parse(self, row: TableRow) -> Iterator[Record]:
        """An image that cannot be had leaves the document, and takes its row of similarities along."""
        images, matrix = row["image_info"], row.get("similarity_matrix")
        if matrix is not None and [len(scores) for scores in matrix] != [len(row["text_list"])] * len(images):
            raise BadSample("malformed row", "its similarity_matrix is not images x sentences")
        kept: dict[int, TableRow] = {}
        faults = []
        for number, image in enumerate(images):
            try:
                encoded = image.get("image_base64") or self._embedded(image["image_name"])
                kept[number] = image | {"image_base64": encoded}
            except BadSample as error:
                faults.append(BadSample(error.reason, ": ".join(filter(None, (image["image_name"], error.detail)))))
        if not kept:
            raise faults[0] if faults else BadSample("missing image", "the document names none")
        document = row | {"image_info": list(kept.values())}
        if matrix is not None:
            document["similarity_matrix"] = [matrix[number] for number in kept]
        notes = {"missing or unreadable images left out of their documents": len(faults)}
        yield Record(members={"json": json.dumps(document, ensure_ascii=False).encode()}, info=None, notes=notes)

    def _embedded(self, name: object) -> str:
        read_header(data := self.read_image(text_of(name)))
        return b64encode(data).decode()
