"""Drawing the survey sample for adaptation."""

import pytest

from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.sampling import draw_survey_sample
from rail.afterburner.io.settings import Settings


def test_draw_survey_sample_with_pdf_input_does_not_read_pdfs(chain, survey, prediction, monkeypatch):
    inputs = open_inputs(survey, Settings({}), prediction.to_qp())
    monkeypatch.setattr(inputs.ensemble, "read", lambda rows: pytest.fail("The PDFs were read"))
    sample = draw_survey_sample(GalaxyReader(inputs, chain.bands.options, Settings({})), AdaptationOptions())
    assert len(sample) == len(prediction)
