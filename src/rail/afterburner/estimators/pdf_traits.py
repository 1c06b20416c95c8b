"""What an afterburner may assume about incoming PDFs, by the estimator name that their metadata records."""

from dataclasses import dataclass

from rail.afterburner.training.provenance import TrainingProvenance


@dataclass(frozen=True)
class PdfTraits:
    """The properties of an estimator's PDFs. The defaults are those of an unknown estimator.

    Attributes
    ----------
    is_noise_robust
        Whether the PDFs broaden correctly for a survey that is much shallower than the training set.
    has_informative_shape
        Whether the PDFs' shapes help the Refiner. TPZ's do not, because it reads the same photometry as the networks.
    has_calibrated_inlier_probability
        Whether the PDFs' probability of a correct redshift needs almost no correction by the NNC.
    is_fallback_beyond_spectra
        Whether the Refiner returns these PDFs where it has no spectra. TPZ has none there either, and is no more
        accurate there than the blend.
    """

    is_noise_robust: bool = False
    has_informative_shape: bool = True
    has_calibrated_inlier_probability: bool = False
    is_fallback_beyond_spectra: bool = True


PDF_TRAITS_BY_ESTIMATOR: dict[str | None, PdfTraits] = {
    "TPZ": PdfTraits(is_noise_robust=True, has_informative_shape=False, is_fallback_beyond_spectra=False),
    "Refiner": PdfTraits(is_noise_robust=True, has_calibrated_inlier_probability=True),
    "Sharpener": PdfTraits(is_noise_robust=True),
}


def get_incoming_pdf_traits(provenance: TrainingProvenance) -> PdfTraits:
    """Return the traits of the PDFs that a method is trained on.

    Parameters
    ----------
    provenance
        The metadata of the method's training inputs.
    """
    return PDF_TRAITS_BY_ESTIMATOR.get(provenance.estimator_description, PdfTraits())
