"""Rejection of invalid and corrupted model files by `load_model`."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    DC2_TEST_PATH,
)

from rail.afterburner.errors import InputError
from rail.afterburner.io.model_layout import MODEL_FORMAT
from rail.afterburner.io.models import MODEL_HEADER_FILE, load_model, save_model


def rewrite_archive(source, transform):
    with zipfile.ZipFile(source) as original, zipfile.ZipFile("changed.npz", "w") as changed:
        for name in original.namelist():
            changed.writestr(name, transform(name, original.read(name)))
    return "changed.npz"


def test_load_model_with_oversized_array_header_raises_input_error(tpz):
    save_model(tpz, "valid.npz")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**10,)})
    oversized_path = rewrite_archive(
        "valid.npz", lambda name, content: header.getvalue() if name == "trees/links.npy" else content
    )
    with pytest.raises(InputError, match=r"declares an array of shape \(10000000000,\)"):
        load_model(oversized_path)


def test_load_model_with_invalid_file_raises_input_error_with_cause(tpz):
    save_model(tpz, "valid.npz")
    valid_bytes = Path("valid.npz").read_bytes()
    corrupted_bytes = bytearray(valid_bytes)
    corrupted_bytes[len(valid_bytes) // 2] ^= 1
    np.savez("arrays.npz", x=np.ones(3))
    contents_by_message = {
        "truncated or damaged": valid_bytes[: len(valid_bytes) // 2],
        "damaged": corrupted_bytes,
        "it is a pickle": pickle.dumps({"trees": []}),
        "another kind of file": DC2_TEST_PATH.read_bytes(),
        "a zip archive without afterburner.json": Path("arrays.npz").read_bytes(),
    }
    for message, content in contents_by_message.items():
        Path("model.pkl").write_bytes(content)
        with pytest.raises(InputError, match=f"model.pkl is not an afterburner model.*{message}"):
            load_model("model.pkl")
    newer_format_path = rewrite_archive(
        "valid.npz",
        lambda name, content: (
            json.dumps(json.loads(content) | {"format": MODEL_FORMAT + 1}) if name == MODEL_HEADER_FILE else content
        ),
    )
    with pytest.raises(InputError, match="newer format"):
        load_model(newer_format_path)


@pytest.mark.parametrize("corrupt_links", [lambda links: links + 2**30, lambda links: links.astype(object)])
def test_load_model_with_corrupted_tree_links_raises_input_error(tpz, corrupt_links):
    save_model(tpz, "valid.npz")
    links = io.BytesIO()
    np.save(links, corrupt_links(tpz.forest.node_links))
    with pytest.raises(InputError, match=r"changed.npz .*(inconsistent tree links|damaged)"):
        load_model(
            rewrite_archive(
                "valid.npz", lambda name, content: links.getvalue() if name == "trees/links.npy" else content
            )
        )
