"""A small click log, in which queries and products both repeat."""

import json

from tests.samples import COLOURS, encode, picture

PRODUCTS = 16


def log_rows():
    """A colour's query likes its products by turns 1, 2 and 3, and each product has a query of its own."""
    rows = []
    for number in range(PRODUCTS):
        colour, other = (list(COLOURS)[(number + shift) % 4] for shift in (0, 1))
        product = {"image": f"photos/{number}.jpg", "sku": f"{number:03d}", "name": f"item {number} in {colour}"}
        grades = {f"{colour} things": 1 + number % 3, f"picture {number}": 2, f"{other} things": 0}
        rows += [{"query": query, **product, "grade": grade} for query, grade in grades.items()]
    return rows


def write_log(folder, rows=None, name="log.jsonl"):
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    for number in range(PRODUCTS + 4):
        (folder / f"photos/{number}.jpg").write_bytes(encode(picture(number, (32, 32)), "PNG"))
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows or log_rows()))
    return folder / name


def with_everything(rows):
    """Negatives of uneven number, one of which is relevant and one outside the table, and some images as queries."""
    for at, row in enumerate(rows):
        number = int(row["sku"])
        row["wrong"] = [f"photos/{(number + 4) % PRODUCTS}.jpg", f"photos/{PRODUCTS + at % 2}.jpg"][: at % 4]
        row["unlike"] = ["blue things", f"nothing like {at}"][: (at + 1) % 3]
        row["name"] = row["name"] if number % 5 else ""
        row["like"] = f"photos/{PRODUCTS + 2 + number % 2}.jpg" if row["query"] in ("picture 3", "picture 6") else ""
    rows[10]["query"] = ""
    return rows


EVERYTHING = "--title-column name --title-weight 0.3 --negative-media-column wrong --negative-caption-column unlike"
EVERYTHING = [*EVERYTHING.split(), "--query-media-column", "like"]
