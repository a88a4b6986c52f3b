"""Writes this folder's files with NumPy, ml_dtypes, safetensors and PyTorch. Run it from here."""

import gzip
import pickle
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file

# Eighths are exact in every float type.
random = np.random.default_rng(0)
q, k, v = (random.integers(-16, 17, (2, 2, n, 2)).astype("f4") / 8 for n in (3, 4, 4))
mask = np.array([[1, 0, 1, 1], [1, 1, 0, 1], [0, 1, 1, 0]], bool)
lengths = np.array([4, 3], "i4")
clean = {"q": q, "k": k, "v": v, "mask": mask, "key_lengths": lengths}

visible = mask & (np.arange(4) < lengths[:, None, None, None])
weights = np.exp(q.astype("f8") @ k.mT / np.sqrt(2)) * visible
np.savez("expected.npz", out=weights / weights.sum(-1, keepdims=True) @ v)


def cast(floats, mask, key_lengths):
    types = {"mask": mask, "key_lengths": key_lengths}
    return {name: x.astype(types.get(name, floats)) for name, x in clean.items()}


def renamed(arrays, *names):
    return dict(zip(names, arrays.values()))


def for_torch(arrays):
    return {name: torch.from_numpy(x) for name, x in arrays.items()}


def zipped(path, entries, compression=zipfile.ZIP_STORED, version=None):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, x in entries:
            with archive.open(name, "w") as file:
                np.lib.format.write_array(file, x, version)


Path("same").mkdir(exist_ok=True)
np.savez("same/clean.npz", **clean)
np.savez_compressed("same/compressed_f64.npz", **cast("f8", "i8", "i8"))
np.savez("same/f64_with_f32.npz", **{**cast("f4", "u1", "u8"), "q": q.astype("f8")})
np.savez("same/big_endian.npz", **cast(">f4", ">i2", ">u4"))
np.savez("same/fortran.npz", **{name: np.asfortranarray(x) for name, x in clean.items()})
np.savez("same/long_names.npz", **renamed(clean, "Query", "KEY", "value", "Mask", "KEY_LENGTHS"))
np.savez("same/with_an_object.npz", **clean, temperature=1, config={"layer": 5})
zipped("same/version_2.npz", [(f"{n}.NPY", x) for n, x in clean.items()], version=(2, 0))
zipped("same/version_3.npz", [(f"{n}.npy", x) for n, x in clean.items()], version=(3, 0))
torch_names = renamed(cast("f8", "i1", "u2"), "query", "Key", "V", "MASK", "key_lengths")
save_file(for_torch(torch_names), "same/torch.safetensors", {"format": "pt"})
# Past this limit zipfile writes the records of an archive over 4 GiB.
limit, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, 1
np.savez_compressed("same/zip64.npz", **clean)
zipfile.ZIP64_LIMIT = limit

Path("refused").mkdir(exist_ok=True)
np.savez("refused/positional.npz", q, k, v)
np.savez("refused/two_names.npz", q=q, k=k, Query=q)
np.savez("refused/float_mask.npz", q=q, k=k, mask=mask.astype("f4"))
np.savez("refused/mask_255.npz", q=q, k=k, mask=mask.astype("u1") * 255)
np.savez("refused/bool_bias.npz", q=q, k=k, bias=mask)
np.savez("refused/negative_length.npz", q=q, k=k, key_lengths=[4, -1])
np.savez("refused/huge_length.npz", q=q, k=k, key_lengths=np.array([4, 2**64 - 1], "u8"))
np.savez("refused/float_length.npz", q=q, k=k, key_lengths=[4.0, 3.0])
np.savez("refused/bf16.npz", q=q.astype(ml_dtypes.bfloat16), k=k)
np.savez("refused/complex.npz", q=q.astype("c8"), k=k)
np.savez("refused/records.npz", q=np.zeros(2, [("x", "f4"), ("y", "f4")]), k=k)
np.save("refused/dict.npy", {"q": q})
torch.save(for_torch({"q": q}), "refused/new.pt")
torch.save(for_torch({"q": q}), "refused/old.bin", _use_new_zipfile_serialization=False)
Path("refused/protocol_0.pkl").write_bytes(pickle.dumps({"q": [1.0]}, 0))
Path("refused/protocol_5.dat").write_bytes(pickle.dumps({"q": q}, 5))
zipped("refused/bzip2.npz", [("q.npy", q), ("k.npy", k)], zipfile.ZIP_BZIP2)
with warnings.catch_warnings(action="ignore"):
    zipped("refused/appended.npz", [("q.npy", q), ("k.npy", k), ("q.npy", -q)])
with Path("refused/two_arrays.npy").open("wb") as file:
    np.save(file, q)
    np.save(file, k)
with gzip.GzipFile("refused/q.npy.gz", "wb", mtime=0) as file:
    np.save(file, q)
