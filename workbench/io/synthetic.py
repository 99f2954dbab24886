"""Invented interactions with the shape of MovieLens-20M, for benchmarks and tuning."""

import numpy as np
from scipy import sparse

from workbench.io.interactions import Interactions
from workbench.jit import cached_njit

# Quantile: count. The ends and quartiles are ML-20M's; the rest fit its means and deviations.
PER_USER = {0: 20, 0.25: 35, 0.5: 68, 0.75: 155, 0.9: 312, 0.97: 630, 0.99: 1060, 0.99816: 2000,
            0.9998: 3500, 1: 9254}  # fmt: skip
PER_ITEM = {0: 1, 0.25: 3, 0.5: 18, 0.75: 205, 0.9: 1306, 0.97: 5700, 0.99: 13000, 0.999: 38000,
            1: 67310}  # fmt: skip
TASTES, TASTES_PER_USER, LATENT_SIZE = 128, 3, 12
TASTE_STRENGTH = 3.5  # a linear model then doubles popularity's NDCG, as on ML-20M


def generate(users: int, items: int, entries: int, seed: int) -> Interactions:
    if not (users > 0 and items > 0 and max(users, items) <= entries <= users * (items // 2)):
        raise ValueError(
            f"{entries:,} entries do not suit {users:,} users and {items:,} items: every user and "
            "item needs one, and no user takes more than half the items"
        )
    rng = np.random.default_rng(seed)
    per_user = rng.permutation(_counts(PER_USER, users, entries, most=items // 2))
    per_item = rng.permutation(_counts(PER_ITEM, items, entries, most=(users + 1) // 2))

    # A deck of item cards for each taste. Popular items get extra cards, as repeats are put back.
    latent = rng.normal(size=(items, LATENT_SIZE)) @ rng.normal(size=(LATENT_SIZE, TASTES))
    appeal = np.exp(latent * (TASTE_STRENGTH / LATENT_SIZE**0.5))
    copies = np.round(per_item * (1 + 14 * per_item / users) / 5).astype(np.int64)
    copies += per_item >= np.median(per_item)  # enough distinct cards for the keenest user
    cards = rng.multinomial(copies, appeal / appeal.sum(axis=1, keepdims=True)).T
    decks = np.repeat(np.tile(np.arange(items, dtype=np.int32), TASTES), cards.ravel())
    deck_sizes = cards.sum(axis=1)
    tastes = rng.choice(TASTES, (users, TASTES_PER_USER), p=deck_sizes / len(decks))

    indptr = np.append(0, per_user.cumsum())
    indices = np.full(entries, -1, np.int32)
    indices[rng.choice(entries, items, replace=False)] = np.arange(items)  # no item goes unused
    _deal(indptr, indices, items, decks, np.append(0, deck_sizes.cumsum()), tastes, rng)
    matrix = sparse.csr_array((np.ones(entries, bool), indices, indptr), shape=(users, items))
    matrix.sort_indices()
    return Interactions(matrix)


def _counts(quantiles: dict[float, int], size: int, total: int, most: int) -> np.ndarray:
    """`size` counts from 1 to `most` that add up to `total`, spread as the quantiles are."""
    shape = np.exp(np.interp(np.linspace(0, 1, size), [*quantiles], np.log([*quantiles.values()])))
    low, high = 0.0, float(most)
    for _ in range(60):
        scale = (low + high) / 2
        fits = np.clip(np.round(shape * scale), 1, most).sum() <= total
        low, high = (scale, high) if fits else (low, scale)
    counts = np.clip(np.round(shape * low), 1, most).astype(np.int64)
    counts[np.flatnonzero(counts < most)[::-1][: total - counts.sum()]] += 1
    return counts


@cached_njit()
def _deal(
    indptr: np.ndarray,
    indices: np.ndarray,
    items: int,
    decks: np.ndarray,
    deck_starts: np.ndarray,
    tastes: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Fills each row's free places (-1) with distinct items from the decks of its tastes."""
    holder = np.full(items, -1)
    for user in range(len(tastes)):
        row = indices[indptr[user] : indptr[user + 1]]
        holder[row[row >= 0]] = user
        for place in np.flatnonzero(row < 0):
            taste = tastes[user, int(rng.random() * tastes.shape[1])]
            start, stop = deck_starts[taste], deck_starts[taste + 1]
            while True:
                item = decks[start + int(rng.random() * (stop - start))]
                if holder[item] != user:
                    break
                if rng.random() < 0.2:  # a user who has seen most of a taste looks further
                    start, stop = 0, len(decks)
            holder[item] = user
            row[place] = item
