"""The calls that wide.py times, at sizes that nothing was tuned for, and their peers."""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.spatial import distance
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn import functional

import workbench as wb
from benchmarks.local_shapes import FORMS, Shape, our_step, peer_step, tensors, unfold_bmm
from workbench.networks.geometry import fit_window
from workbench.runtime import Gpu, select_device
from workbench.torch import LocallyConnected2d

ON_GPU = isinstance(select_device(), Gpu)
DEVICE = select_device().name
WAYS = ["NumPy", "device arrays"][: 1 + ON_GPU]
LENGTH, ITEMS, HIDDEN, BATCH = 97, 3100, 96, 100
POWERS = {"cityblock": 1, "euclidean": 2, "minkowski": 3, "chebyshev": math.inf}


class Trial(NamedTuple):
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]] = {}  # noqa: RUF012
    tolerance: float = 0  # 0 where results are not comparable, as after random training


class Case(NamedTuple):
    work: str
    make: Callable[[int], Trial]
    sizes: tuple[int, int, int]


def case(work: str, tiny: int, usual: int, make: Callable, *settings: Any, power: int = 1) -> Case:
    """The work is proportional to the size, which `make` takes last, raised to `power`."""
    sizes = tiny, usual, round(usual * 10 ** (1 / power))
    return Case(work.format(f"{usual:,}"), partial(make, *settings), sizes)


def computing() -> list[Case]:
    matrices = [("euclidean", "NumPy", "float64"), ("cosine", "NumPy", "float32")]
    matrices += [("chebyshev", "NumPy", "float32"), ("cityblock", "pandas", "float64")]
    matrices += [(metric, way, "float32") for way in WAYS for metric in ("cityblock", "euclidean")]
    searches = [("euclidean", way, "float32") for way in WAYS] + matrices[3:4]
    networks = [("local", way) for way in WAYS] + [("convolutional", "NumPy"), ("dense", "pandas")]
    shape = f"{{}} x 613 x {LENGTH}"
    return [
        *(case(f"cdist {shape}, {', '.join(each)}", 7, 700, cdist, *each) for each in matrices),
        case(f"cdist {shape}, minkowski 3, NumPy", 7, 30, cdist, "minkowski", "NumPy", "float64"),
        case(f"cdist {shape}, euclidean, float64, into one `out`", 7, 700, cdist_in_place),
        case("cdist {} x 61, DTW, lists of unequal series", 3, 70, warping),
        *(case(f"pdist {{}} x {LENGTH}, {way}", 7, 900, pdist, way, power=2) for way in WAYS),
        *(case(f"knn {shape}, {', '.join(each)}", 7, 700, knn, *each) for each in searches),
        case(f"Autoencoder epoch, {{}} x {ITEMS:,}", 20, 900, autoencoder, "fit"),
        case("Autoencoder.scores, {} users", 1, 90, autoencoder, "scores"),
        case("recommend, {} users", 1, 900, autoencoder, "recommend"),
        case("evaluate, {} users", 20, 900, autoencoder, "evaluate"),
        *(case(f"local2d and backward, batch {{}}, {way}", 1, 20, local2d, way) for way in WAYS),
        case("LocallyConnected2d and backward, batch {}", 1, 20, local2d, "module"),
        case("local1d, batch {}, NumPy", 1, 20, local1d),
        *(case(f"Network epoch, {{}} rows, {', '.join(n)}", 10, 500, fit, *n) for n in networks),
        *(case(f"predict_proba, {{}} rows, {', '.join(n)}", 1, 500, proba, *n) for n in networks),
    ]


def surroundings(folder: Path) -> list[Case]:
    return [
        case(f"read_series, CSV of {{}} x {LENGTH}", 7, 900, read_series, folder),
        case("read_interactions, CSV of {} users", 20, 900, read_interactions, folder),
        case("read_interactions, DataFrame of {} users", 20, 900, read_interactions, None),
        case("split, {} users", 20, 900, split),
        case("save and load, {} items", 30, ITEMS, checkpoint, folder),
        case("sweep of {} settings", 2, 70, sweep),
        case("DistancePanel, {} series", 7, 900, distance_panel, folder, power=2),
        case("TrainingPanel, one epoch of {} users", 20, 900, training_panel),
    ]


def normal(*shape: int, dtype: str = "float32") -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def given(way: str, array: np.ndarray) -> Any:
    if way == "pandas":
        return pd.DataFrame(array.reshape(len(array), -1))
    return array if way == "NumPy" else tensor(array)


def tensor(data: Any) -> torch.Tensor:
    is_frame = isinstance(data, pd.DataFrame)
    return torch.as_tensor(data.to_numpy(copy=True) if is_frame else data, device=DEVICE)


def in_pytorch(function: Callable, *inputs: Any) -> Callable[[], Any]:
    """The peer moves data between host and device as we must. Its first result is compared."""

    def call() -> Any:
        results = function(*map(tensor, inputs))
        results = results if isinstance(results, tuple) else (results,)
        if not isinstance(inputs[0], torch.Tensor):
            results = [each.cpu() for each in results]
        return results[0]

    return call


def two_sets(way: str, dtype: str, n: int) -> list[Any]:
    return [given(way, normal(rows, LENGTH, dtype=dtype)) for rows in (n, 613 if n > 7 else 9)]


def pytorch_cdist(metric: str, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if metric == "cosine":
        return 1 - functional.normalize(x) @ functional.normalize(y).T
    return torch.cdist(x, y, POWERS[metric])


def cdist(metric: str, way: str, dtype: str, n: int) -> Trial:
    (X, Y), options = two_sets(way, dtype, n), {"p": 3} if metric == "minkowski" else {}
    peers = {"PyTorch": in_pytorch(partial(pytorch_cdist, metric), X, Y)}
    if way != "device arrays":
        peers["SciPy"] = lambda: distance.cdist(X, Y, metric, **options)
    if way != "device arrays" and metric in ("euclidean", "cosine"):  # the rest go to SciPy
        peers["scikit-learn"] = lambda: pairwise_distances(X, Y, metric)
    return Trial(lambda: wb.cdist(X, Y, metric, **options), peers, 1e-4)


def cdist_in_place(n: int) -> Trial:
    """With no page faults in a fresh result."""
    X, Y = two_sets("NumPy", "float64", n)
    return Trial(partial(wb.cdist, X, Y, out=np.empty((len(X), len(Y)))))


def warping(n: int) -> Trial:
    X, Y = ([normal(LENGTH - row % 30) for row in range(rows)] for rows in (n, min(n, 61)))
    return Trial(lambda: wb.cdist(X, Y, "dtw", radius="10%"))


def pdist(way: str, n: int) -> Trial:
    X = given(way, normal(n, LENGTH))
    peers = {"PyTorch": in_pytorch(torch.pdist, X)}
    peers |= {"SciPy": lambda: distance.pdist(X)} if way == "NumPy" else {}
    return Trial(lambda: wb.pdist(X), peers, 1e-4)


def knn(metric: str, way: str, dtype: str, n: int) -> Trial:
    X, Y = two_sets(way, dtype, n)
    index = NearestNeighbors(n_neighbors=5, algorithm="brute", metric=metric)

    def search(x: torch.Tensor, y: torch.Tensor) -> tuple:
        return pytorch_cdist(metric, x, y).topk(5, largest=False)

    peers = {"PyTorch": in_pytorch(search, X, Y)}
    if way != "device arrays":
        peers["scikit-learn"] = lambda: index.fit(Y).kneighbors(X)[0]
    return Trial(lambda: wb.knn(X, Y, 5, metric)[0], peers, 1e-4)


@cache
def ratings(users: int) -> pd.DataFrame:
    random, count = np.random.default_rng(users), 40 * users
    user, item = np.arange(count) // 40, (ITEMS * random.random(count) ** 2).astype(int)
    return pd.DataFrame({"userId": user, "movieId": item, "rating": 4.0}).drop_duplicates()


def seen(users: int) -> sparse.csr_array:
    user, item, _ = map(np.asarray, dict(ratings(users)).values())
    return sparse.csr_array((np.ones(len(user), np.float32), (user, item)), (users, ITEMS))


def autoencoder(call: str, users: int) -> Trial:
    matrix, model = seen(users), wb.Autoencoder(HIDDEN, batch_size=BATCH, precision="float32")
    w = {k: tensor(v) for k, v in model.fit(matrix, epochs=0).get_parameters().items()}
    optimizer = torch.optim.Adam([each.requires_grad_() for each in w.values()], fused=True)

    def logits(rows: sparse.csr_array, noise: float = 0) -> tuple[torch.Tensor, Any]:
        items, starts = tensor(rows.indices), tensor(rows.indptr)
        kept = functional.dropout(torch.ones(len(items), device=DEVICE), noise)
        sums = functional.embedding_bag(
            items, w["W1"], starts[:-1], mode="sum", per_sample_weights=kept
        )
        places = torch.repeat_interleave(starts.diff(), output_size=len(items)), items
        return torch.addmm(w["b2"], torch.sigmoid(sums + w["b1"]), w["W2"]), places

    def epoch() -> float:
        for start in range(0, users, BATCH):
            z, places = logits(matrix[start : start + BATCH], 0.5)
            target = torch.zeros_like(z)
            target[places] = 1
            optimizer.zero_grad()
            loss = functional.binary_cross_entropy_with_logits(z, target, reduction="sum")
            (loss / len(z)).backward()
            optimizer.step()
        return loss.item()

    @torch.no_grad()
    def top() -> pd.Series:
        z, places = logits(matrix)
        z[places] = -torch.inf
        scores, items = (each.cpu().numpy().ravel() for each in z.topk(10))
        user, rank = np.divmod(np.arange(10 * users), 10)
        table = {"user": user, "rank": rank + 1, "item": items, "score": 1 / (1 + np.exp(-scores))}
        return pd.DataFrame(table)["score"]

    if call == "fit":
        return Trial(lambda: model.fit(matrix, epochs=1), {"PyTorch": epoch})
    if call == "scores":
        scores = torch.no_grad()(lambda: logits(matrix)[0].sigmoid().cpu())
        return Trial(lambda: model.scores(matrix), {"PyTorch": scores}, 1e-4)
    if call == "recommend":
        return Trial(lambda: model.recommend(matrix)["score"], {"PyTorch": top}, 1e-4)
    test = matrix.multiply(np.arange(ITEMS) % 5 == 0).tocsr()
    return Trial(partial(wb.evaluate, model, matrix - test, test))


def local2d(way: str, batch: int) -> Trial:
    shape = Shape("", batch, fit_window((5, 37, 29), 12, 4, 2), "relu")
    arrays = [each.numpy() if way == "NumPy" else each.to(DEVICE) for each in tensors(shape, "cpu")]
    forms = {form: partial(unfold_bmm, form=form) for form in FORMS}

    peers = {
        f"PyTorch, {name}": in_pytorch(partial(peer_step, shape, forward=form), *arrays)
        for name, form in forms.items()
    }
    if way != "module":
        return Trial(lambda: our_step(shape, *arrays)[0], peers, 1e-4)
    module = LocallyConnected2d(5, 12, (37, 29), 4, 2, activation="relu", device=DEVICE)
    x, module.weight.data, module.bias.data, dy = arrays
    leaves = [x.requires_grad_(), *module.parameters()]
    return Trial(lambda: (y := module(x), torch.autograd.grad(y, leaves, dy))[0], peers, 1e-4)


def local1d(batch: int) -> Trial:
    x, weight = normal(batch, 3, 2101), normal(699, 6, 3, 7)
    peer = in_pytorch(lambda x, w: torch.einsum("bcpk,pfck->bfp", x.unfold(2, 7, 3), w), x, weight)
    return Trial(lambda: wb.local1d(x, weight, stride=3), {"PyTorch": peer}, 1e-4)


class StridedView(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.weight, self.bias = map(nn.Parameter, tensors(shape, "cpu")[1:3])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return unfold_bmm(self.shape, x, self.weight, self.bias, "strided view")


def two_networks(kind: str) -> tuple[wb.Network, nn.Module]:
    image = (2, 22, 22)
    if kind == "local":
        ours = [wb.Local(6, 4, stride=2, activation="relu")]
        theirs, width = [StridedView(Shape("", 1, fit_window(image, 6, 4, 2), "relu"))], 600
    elif kind == "convolutional":
        ours = [wb.Conv(12, 3, activation="relu"), wb.MaxPool(2)]
        theirs, width = [nn.Conv2d(2, 12, 3), nn.ReLU(), nn.MaxPool2d(2)], 1200
    else:
        ours = [wb.Dense(150, activation="relu"), wb.Dropout(0.2)]
        theirs, width = [nn.Flatten(), nn.Linear(968, 150), nn.ReLU(), nn.Dropout(0.2)], 150
    peer = nn.Sequential(*theirs, nn.Flatten(), nn.Linear(width, 7))
    return wb.Network(image, [*ours, wb.Dense(7)], batch_size=50), peer.to(DEVICE)


def fit(kind: str, way: str, rows: int) -> Trial:
    (network, peer), X = two_networks(kind), given(way, normal(rows, 2, 22, 22))
    labels, optimizer = np.arange(rows) % 7, torch.optim.Adam(peer.parameters(), fused=True)

    def epoch() -> float:
        images, classes = tensor(X).reshape(-1, 2, 22, 22), tensor(labels)
        for batch in torch.randperm(rows, device=DEVICE).split(50):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(peer(images[batch]), classes[batch])).backward()
            optimizer.step()
        return loss.item()

    return Trial(lambda: network.fit(X, labels, epochs=1), {"PyTorch": epoch})


def proba(kind: str, way: str, rows: int) -> Trial:
    (network, peer), X = two_networks(kind), given(way, normal(rows, 2, 22, 22))
    peer.eval().requires_grad_(False)
    theirs = in_pytorch(lambda x: peer(x.reshape(-1, 2, 22, 22)).softmax(1), X)
    return Trial(lambda: network.predict_proba(X), {"PyTorch": theirs})


def series_file(folder: Path, n: int) -> Path:
    table = pd.DataFrame(normal(n, LENGTH)).add_prefix("t").assign(label=np.arange(n) % 3)
    table.to_csv(path := folder / f"series{n}.csv", index=False, float_format="%.5f")
    return path


def read_series(folder: Path, n: int) -> Trial:
    path = series_file(folder, n)
    peers = {"pandas": lambda: pd.read_csv(path).drop(columns="label").to_numpy()}
    return Trial(lambda: wb.read_series(path).values.reshape(n, -1), peers, 1e-5)


def read_interactions(folder: Path | None, users: int) -> Trial:
    source: Any = ratings(users)
    if folder:
        source.to_csv(source := folder / f"ratings{users}.csv", index=False)

    def by_pandas() -> np.ndarray:
        table = pd.read_csv(source) if folder else source
        places = [table[name].factorize(sort=True)[0] for name in ("userId", "movieId")]
        return sparse.csr_array((np.ones(len(table), np.float32), places)).indices

    return Trial(lambda: wb.read_interactions(source).matrix.indices, {"pandas": by_pandas}, 1e-9)


def split(users: int) -> Trial:
    return Trial(wb.read_interactions(ratings(users)).split)


def checkpoint(folder: Path, items: int) -> Trial:
    model, path = wb.Autoencoder().fit(sparse.eye_array(20, items), epochs=1), folder / "model"
    arrays = model.get_parameters().items()
    state = {name + slot: tensor(array) for name, array in arrays for slot in ("", "v", "u")}
    peers = {"PyTorch": lambda: (torch.save(state, path), torch.load(path))}
    return Trial(lambda: (model.save(path), wb.load(path)), peers)


def sweep(count: int) -> Trial:
    return Trial(lambda: wb.sweep(lambda x: {"square": x * x}, {"x": list(range(count))}))


def distance_panel(folder: Path, n: int) -> Trial:
    return Trial(partial(wb.ui.DistancePanel, wb.read_series(series_file(folder, n))))


def training_panel(users: int) -> Trial:
    model = wb.Autoencoder(HIDDEN, batch_size=BATCH, precision="float32")
    panel = wb.ui.TrainingPanel(model, seen(users))
    return Trial(lambda: (panel.step(), panel.wait()))
