"""WKV against its recurrence in float64. As a program, it checks the Triton kernel in Triton's interpreter."""

import itertools

import torch

CASES = list(itertools.product([64, 80], [1, 49, 77, 196], ["usual", "extreme"]))


def recurrence(r, k, v, w, u):
    decay, count = torch.exp(-torch.exp(w)), r.shape[1]
    outer = [k[:, t, :, :, None] * v[:, t, :, None, :] for t in range(count)]
    total = [u[:, :, None] * term for term in outer]
    for order in (range(count), reversed(range(count))):
        state = 0 * w[:, 0, :, :, None]
        for t in order:
            total[t] = total[t] + state
            state = decay[:, t, :, :, None] * state + outer[t]
    return torch.einsum("bthk,bthkv->bthv", r, torch.stack(total, 1))


def check(operator, size, tokens, decays, device="cpu", batch=2, heads=2):
    chance = torch.Generator().manual_seed(size + tokens)
    r, k, v, w, dy = torch.randn(5, batch, tokens, heads, size, generator=chance)
    w = 1.5 * w - 3
    if decays == "extreme":
        # Walls that forget everything, among tokens that forget nothing, and whole channels of each kind.
        picks = torch.tensor([-200.0, -30, -30, -8, -8, -8, 0, 3, 12, 90, 500])
        w = picks[torch.randint(len(picks), w.shape, generator=chance)]
        w[..., 0], w[..., 1] = -100, 100
    inputs = r, k, v, w, torch.randn(heads, size, generator=chance)
    results = []
    for function, kind, place in ((operator, torch.float32, device), (recurrence, torch.float64, "cpu")):
        leaves = [x.to(place, kind).requires_grad_() for x in inputs]
        y = function(*leaves)
        results.append([y, *torch.autograd.grad(y, leaves, dy.to(y), materialize_grads=True)])
    for name, found, expected in zip(["y", "dr", "dk", "dv", "dw", "du"], *results, strict=True):
        assert (found.cpu() - expected).abs().max() <= 2e-5 * expected.abs().max() + 1e-12, (name, size, tokens, decays)


if __name__ == "__main__":
    from trainer.models.rwkv.wkv.kernel import triton_wkv

    cases = list(itertools.product([64, 80], [1, 5, 49], ["usual", "extreme"]))  # the interpreter is slow
    for size, tokens, decays in cases:
        check(triton_wkv, size, tokens, decays, **({"batch": 1, "heads": 1} if tokens > 5 else {}))
    print(len(cases), "cases agree")
