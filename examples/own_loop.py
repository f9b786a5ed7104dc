"""The loader in a loop of your own: python examples/own_loop.py MODEL DATA [STEPS]

MODEL is an open_clip name. Under DDP, also give the loader `rank` and `world_size`; to resume, `start_step`.
"""

import itertools
import sys

import open_clip
import torch

from dali_pipe import Dataset, ImageTransform, Loader

name, data, *steps = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
model, loss = open_clip.create_model(name, device=device), open_clip.ClipLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)

dataset = Dataset(data, open_clip.get_tokenizer(name))
loader = Loader(dataset, 32, ImageTransform(model.visual.image_size), device=device)
for step, batch in enumerate(itertools.islice(loader, int(steps[0]) if steps else 300), 1):
    value = loss(*model(batch.media, batch.tokens))
    optimizer.zero_grad()
    value.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {value.item():.3f}")
