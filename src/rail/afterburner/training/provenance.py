"""Metadata of a model's training inputs."""

from dataclasses import dataclass

from rail.afterburner.pdfs.shape_statistics import PdfShapeStatistics

AUGMENTED_CALIBRATION_REASON = (
    "the model is calibrated on augmented rows or simulated ones, for lack of observed galaxies"
)


@dataclass(frozen=True)
class TrainingProvenance:
    """Metadata of a model's training inputs. A model of format 1 has the defaults.

    Attributes
    ----------
    row_count
        The number of rows of the training catalogue.
    id_col
        Its id column, if the user specified one.
    estimator_description
        The description of the estimator of the incoming PDFs, if their metadata has one.
    pdf_shape_statistics
        Summary statistics of the shapes of those PDFs.
    is_calibrated_on_augmented_rows
        Whether there were too few observed galaxies to calibrate on. The model's accuracy is then unknown.
    observed_galaxy_count, augmented_row_count
        The numbers of distinct observed galaxies and of augmented rows. None in a model of format 1 or 2.
    has_population
        Whether the augmented rows are simulated from the galaxy population, which also enters the refined PDFs.
    """

    row_count: int | None = None
    id_col: str | None = None
    estimator_description: str | None = None
    pdf_shape_statistics: PdfShapeStatistics | None = None
    is_calibrated_on_augmented_rows: bool = False
    observed_galaxy_count: int | None = None
    augmented_row_count: int | None = None
    has_population: bool = False

    @property
    def is_population_only(self) -> bool:
        """Whether the model has a population and too few spectra to calibrate on."""
        return self.has_population and self.is_calibrated_on_augmented_rows
