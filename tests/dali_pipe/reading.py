import functools

from dali_pipe import Dataset, SourceOptions
from dali_pipe.index.reader import Reader
from trainer.models.open_clip.files import clip_tokenizer

_tokenizer = functools.cache(clip_tokenizer)


def read(source, index_dir=None, **options):
    """Each sample's texts and its bytes, or the reason why it has none."""
    dataset = Dataset(source, _tokenizer(), SourceOptions(**options), index_dir)
    stored = Reader(dataset).read_range(0, len(dataset))
    return [(entry.texts(), data if isinstance(data, str) else bytes(data)) for _, entry, data in stored]


def captions_of(source, **options):
    return [texts.captions for texts, _ in read(source, **options)]
