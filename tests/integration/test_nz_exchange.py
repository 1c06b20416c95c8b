"""n(z) files as qp reads them."""

import pytest
import qp


def test_nz_file_can_be_indexed_iterated_and_plotted(prediction):
    nz = prediction.nz(n_realizations=10)
    nz.write(".")
    for ensemble in (qp.read("nz.hdf5"), nz.to_qp()):
        assert ensemble[1].mean() == pytest.approx(nz.mean[1], abs=1e-3)
        assert [row.ancil["n_objects"] for row in ensemble] == nz.n_objects.tolist()
        assert ensemble.plot(key=1, xlim=(0, 3)).lines
    assert qp.read("nz_samples.hdf5")[11].ancil["bin_idx"] == 1
