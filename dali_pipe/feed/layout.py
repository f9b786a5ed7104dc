"""How many images and texts a batch has for each sample."""

from typing import NamedTuple


class Layout(NamedTuple):
    """They come in blocks, each with a row for every sample.

    Media: its own, the negatives, and the query's. Texts: its captions, the negatives, and each document's title.
    """

    captions: int = 1
    negative_captions: int = 0
    negative_media: int = 0
    has_titles: bool = False
    has_query_media: bool = False

    @property
    def documents(self) -> int:
        return 1 + self.negative_media

    @property
    def queries(self) -> int:
        return self.captions + self.negative_captions

    @property
    def media(self) -> int:
        return self.documents + self.has_query_media

    @property
    def texts(self) -> int:
        return self.queries + self.documents * self.has_titles
