"""Write n(z) in the formats of qp, sacc, TXPipe and firecrown."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rail.afterburner.io.hdf5 import flush_and_close_file, open_hdf5
from rail.afterburner.io.outputs import open_output, remove_on_failure
from rail.afterburner.utils.arrays import Array, Columns

if TYPE_CHECKING:
    import sacc

COSMOSIS_SECTION = "firecrown_two_point"  # The name under which firecrown's examples list their parameters.
SHIFT_RANGE_SIGMAS = 5
SACC_COVARIANCE_JITTER = 1e-14  # Keeps the covariance of many bins positive definite despite rounding errors.


def write_ensemble(path: Path, columns: Columns, grid: Array, meta: dict[str, Any]) -> None:
    """Write redshift distributions as a qp file.

    Parameters
    ----------
    path
        The output file.
    columns
        The densities `yvals`, shape (rows, grid points). The other columns become ancillary data.
    grid
        The redshifts of the densities.
    meta
        The file's HDF5 attributes.
    """
    with open_output(path, len(columns["yvals"]), grid) as output:
        output.write_all_rows(columns)
        output.meta |= meta


def write_txpipe(path: Path, columns: Columns, grid: Array, meta: dict[str, Any]) -> None:
    """Write redshift distributions as TXPipe's QPNOfZFile.

    TXPipe reads the ensemble from the group `qp`, and its grid from the root group.

    Parameters
    ----------
    path, columns, grid, meta
        As for `write_ensemble`.
    """
    write_ensemble(path, columns, grid, meta)
    with remove_on_failure(path):
        file = open_hdf5(path, "r+")
        try:
            file["qp/meta"] = file["meta"]
            for group in ("data", "ancil"):
                file.move(group, f"qp/{group}")
        finally:
            flush_and_close_file(file)


def to_sacc(grid: Array, density: Array, covariance: Array, metadata: Columns) -> "sacc.Sacc":
    """Build a sacc object with an NZ tracer for each bin and the Gaussian prior `nz_shift` on the mean shifts.

    Parameters
    ----------
    grid
        The redshifts of the densities.
    density
        The n(z), shape (bins, grid points). A bin with a non-finite value gets no tracer.
    covariance
        The covariance of the mean redshifts, shape (bins, bins). The prior omits bins with a non-finite variance.
    metadata
        The tracers' metadata, each as (bins,). NaN is omitted.
    """
    import sacc

    data = sacc.Sacc()
    for index in np.flatnonzero(np.isfinite(density).all(axis=1)):
        values = {name: column[index].item() for name, column in metadata.items() if np.isfinite(column[index])}
        data.add_tracer("NZ", f"source_{index}", grid, density[index], quantity="galaxy_shear", metadata=values)
    if len(valid_indices := np.flatnonzero(np.isfinite(np.diag(covariance)))):
        cholesky_factor = np.linalg.cholesky(
            covariance[np.ix_(valid_indices, valid_indices)] + SACC_COVARIANCE_JITTER * np.eye(len(valid_indices))
        )
        names = [f"source_{index}" for index in valid_indices]
        data.add_tracer_uncertainty_object(
            sacc.NZShiftUncertainty("nz_shift", names, np.zeros(len(valid_indices)), cholesky_factor)
        )
    return data


def write_sacc(path: Path, data: "sacc.Sacc") -> None:
    """Write a sacc object in sacc's FITS format.

    Parameters
    ----------
    path
        The output file, which is overwritten if it exists.
    data
        The object to write.
    """
    with remove_on_failure(path):
        data.save_fits(str(path), overwrite=True)


def format_shift_priors(covariance: Array) -> dict[str, str]:
    """Format the prior on the redshift shifts for firecrown's `PhotoZShift`, as CosmoSIS reads it.

    The prior is symmetric, so it holds for either sign convention of the shift.

    Parameters
    ----------
    covariance
        The covariance of the mean redshifts, shape (bins, bins). Bins with a non-finite variance are omitted.

    Returns
    -------
    dict
        The text of the `values` and `priors` files, and of the `covariance` for the module `correlated_priors`.
    """
    indices = np.flatnonzero(np.isfinite(np.diag(covariance)))
    errors = {f"source_{index}_delta_z": np.sqrt(covariance[index, index]) for index in indices}
    section = f"[{COSMOSIS_SECTION}]"
    lines_by_tag = {
        "values": [
            section,
            *(
                f"{name} = {-SHIFT_RANGE_SIGMAS * error:.6g} 0.0 {SHIFT_RANGE_SIGMAS * error:.6g}"
                for name, error in errors.items()
            ),
        ],
        "priors": [
            "; These priors are marginal. To include the correlations, give the covariance file to correlated_priors.",
            section,
            *(f"{name} = gaussian 0.0 {error:.6g}" for name, error in errors.items()),
        ],
        "covariance": [
            f"# {' '.join(errors)}",
            *(" ".join(f"{value:.9g}" for value in row) for row in covariance[np.ix_(indices, indices)]),
        ],
    }
    return {tag: "\n".join(lines) + "\n" for tag, lines in lines_by_tag.items()}
