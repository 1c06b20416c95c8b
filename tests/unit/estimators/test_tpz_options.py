"""Presets and name validation of `TPZOptions`."""

import pytest

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.tpz.options import TPZOptions


def test_tpz_options_constructed_directly_apply_preset_and_reject_unknown_name():
    assert (TPZOptions(preset="paper").min_leaf, TPZOptions(preset="paper", min_leaf=4).min_leaf) == (30, 4)
    assert TPZOptions(preset="paper") == TPZOptions.from_keywords(preset="paper") != TPZOptions()
    for constructor in (TPZOptions, TPZOptions.from_keywords):
        with pytest.raises(InputError, match=r"no option 'n_tres'. The nearest is 'n_trees'"):
            constructor(n_tres=5)
