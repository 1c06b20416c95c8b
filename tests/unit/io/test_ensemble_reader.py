"""`EnsembleReader` on another estimator's output file."""

import numpy as np
import qp
from rail.utils.path_utils import find_rail_file

from rail.afterburner.io.ensembles import EnsembleReader

GRID = np.linspace(0, 3, 301)


def test_ensemble_reader_with_bpz_file_matches_qp_modes():
    path = find_rail_file("examples_data/testdata/output_BPZ_lite.hdf5")
    reader, qp_ensemble = EnsembleReader(path), qp.read(path)
    modes = reader.decode(reader.read(slice(None)), GRID).compute_modes()
    np.testing.assert_allclose(modes, qp_ensemble.mode(GRID).ravel(), atol=0.0051)
