"""Detection of the files of a survey that differ from the others after a model's correction."""

import numpy as np

from rail.afterburner.adaptation.domain_shift import ADAPT_MODEL_HINT, classify_shift
from rail.afterburner.adaptation.file_comparison import FILE_SCREENING_ROWS, MAX_FULL_FILE_COMPARISONS, compare_files
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.io.formats import MultiFileCatalogue
from rail.afterburner.io.galaxy_reader import GalaxyReader
from rail.afterburner.io.sampling import draw_bottom_k_sample, make_evenly_spaced_slices
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.progress import log

MIN_FILE_CHECK_ROWS, FILE_CHECK_BLOCK_COUNT = 4000, 5  # The rows are the total over the files; the blocks per file.
MAX_FILES_PER_COMPARISON = 250  # Limits the sample to 100,000 rows.
FILE_REMEDY = "Adapt the model to the survey or, if that was done, run this file as a separate survey"
UNCOMPARED_FILE_CAUSE = (
    f"it fails the screening test, and over {MAX_FULL_FILE_COMPARISONS} files differ, so its offsets are not measured. "
    "Run the flagged files as a separate survey"
)


def find_deviant_files(model: TrainedEstimator, reader: GalaxyReader) -> tuple[int, ...]:
    """Log the files whose photometry differs from that of most of the survey, and return their keys.

    Parameters
    ----------
    model
        The trained model, whose corrections are applied first.
    reader
        The reader of the survey.
    """
    catalogue, stored_sample = reader.inputs.catalogue, model.preprocessor.stored_sample
    if not isinstance(catalogue, MultiFileCatalogue) or len(reader.file_keys) < 2 or reader.is_adapted:
        return ()
    if stored_sample is None or stored_sample.fast_shift_test is None:
        return ()
    file_count, deviant_keys = len(reader.file_keys), []
    for file_indices in np.array_split(np.arange(file_count), -(-file_count // MAX_FILES_PER_COMPARISON)):
        sample, row_weights = _sample_files(reader, catalogue.cumulative_row_counts, file_indices)
        corrected, bands = (
            model.preprocessor.zero_point_corrector.correct_zero_points(sample),
            model.bands.options.bands,
        )
        labels = {int(reader.file_keys[index]): reader.file_labels[index] for index in file_indices}
        for key, estimate in compare_files(corrected, stored_sample.fast_shift_test, bands, row_weights).items():
            shift = estimate and classify_shift(estimate, bands, has_user_zero_points=False)
            if estimate is None or shift is not None:
                cause = shift.cause.replace(ADAPT_MODEL_HINT, FILE_REMEDY) if shift else UNCOMPARED_FILE_CAUSE
                log.warning(
                    "Every galaxy of %s is flagged, with confidence 0. Compared with the other files, %s.",
                    labels[key],
                    cause,
                )
                deviant_keys.append(key)
    return tuple(deviant_keys)


def _sample_files(reader: GalaxyReader, cumulative_row_counts: Array, file_indices: Array) -> tuple[Galaxies, Array]:
    """Sample the same number of rows from each file, and return them with the number of rows that each stands for."""
    stops, row_counts = cumulative_row_counts[file_indices], np.diff(cumulative_row_counts, prepend=0)[file_indices]
    max_rows, keys = max(FILE_SCREENING_ROWS, MIN_FILE_CHECK_ROWS // len(stops)), reader.file_keys[file_indices]
    slices = [
        slice(int(stop - count + rows.start), int(stop - count + rows.stop))
        for stop, count in zip(stops, row_counts, strict=True)
        for rows in make_evenly_spaced_slices(int(count), max_rows, FILE_CHECK_BLOCK_COUNT)
    ]
    sample, _ = draw_bottom_k_sample(reader, slices, max_rows * len(stops), np.random.default_rng(0))
    assert sample.file_keys is not None
    order = np.argsort(keys)
    return sample, np.maximum(row_counts / max_rows, 1)[order[np.searchsorted(keys[order], sample.file_keys)]]
