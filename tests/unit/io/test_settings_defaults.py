"""The defaults of the options that are shared with RAIL."""

from rail.core.common_params import SHARED_PARAMS

from rail import afterburner_stages
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.measurements import PhotometryOptions


def test_settings_without_catalog_tag_give_same_options_whether_or_not_rail_is_imported():
    """`Settings` skips the slow import of RAIL if nothing has imported it, which must not change any option."""
    stage_classes = [getattr(afterburner_stages, name) for name in afterburner_stages.__all__]
    groups = {group for stage in stage_classes for group in stage.get_all_option_groups()} - {PhotometryOptions}
    shared_groups = [group for group in groups if any(name in SHARED_PARAMS for name in group.get_field_types())]
    assert len(shared_groups) > 3
    assert [Settings({}).get_options(group) for group in shared_groups] == [group() for group in shared_groups]
