"""Sets in CLIP_benchmark's form."""

import io

import numpy as np

from tests.samples import encode, picture, write_tar


def write_published(folder, names, labels, templates=("a photo of a {c}.",), first=0):
    """A label is a class's number, a list of them, or for retrieval a text."""
    (folder / "test").mkdir(parents=True)
    kind, members = {int: "classification", list: "multilabel", str: "retrieval"}[type(labels[0])], {}
    for number, label in enumerate(labels, first):
        members[f"s{number:07}.png"] = encode(picture(number), "PNG")
        if kind == "multilabel":
            np.save(vector := io.BytesIO(), np.isin(np.arange(len(names)), label).astype(float))
            members[f"s{number:07}.npy"] = vector.getvalue()
        else:
            members[f"s{number:07}.{'txt' if kind == 'retrieval' else 'cls'}"] = str(label)
    write_tar(folder / "test/0.tar", members)
    (folder / "test/nshards.txt").write_text("1")
    (folder / "dataset_type.txt").write_text(kind)
    if names:
        (folder / "classnames.txt").write_text("\n".join(names) + "\n")
        (folder / "zeroshot_classification_templates.txt").write_text("\n".join(templates) + "\n")
    return folder
