"""Writing the metadata and the margin that make a directory of partitions a HATS collection."""

from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.io.hats import HatsFiles, import_optional_module

DEFAULT_MARGIN_ARCSEC = 5.0  # As in LSDB.
INHERITED_PROPERTIES = ("ra_column", "dec_column", "healpix_column", "healpix_order")


def write_collection(source: HatsFiles, directory: Path) -> None:
    """Write the metadata and the margin catalogue of the HATS collection in `directory`.

    Parameters
    ----------
    source
        The input catalogue, whose partitioning and margin width the collection inherits.
    directory
        The collection's root. Its subdirectory of the same name holds a table for each file of `source`, at the same
        relative path.
    """
    hats = import_optional_module("hats", "Writing a HATS catalogue")
    from hats.catalog.dataset.collection_properties import CollectionProperties

    name, margin_name, source_properties = (
        directory.name,
        f"{directory.name}_margin",
        source.hats_catalogue.catalog_info,
    )
    inherited = {field: getattr(source_properties, field) for field in INHERITED_PROPERTIES}
    source.hats_catalogue.partition_info.write_to_file(directory / name / "partition_info.csv")
    hats.catalog.TableProperties(
        catalog_name=name,
        catalog_type=source_properties.catalog_type,
        npix_suffix=source_properties.npix_suffix,
        total_rows=hats.io.write_parquet_metadata(directory / name),
        **inherited,
    ).to_properties_file(directory / name)

    table_paths = [directory / name / path.relative_to(source.directory).as_posix() for path in source.paths]
    margin_order, margin_arcsec = _select_margin_width(source)
    hats.catalog.TableProperties(
        catalog_name=margin_name,
        catalog_type="margin",
        npix_suffix="/",
        total_rows=_write_margin(source.hats_catalogue, table_paths, margin_order, directory / margin_name),
        primary_catalog=name,
        margin_threshold=margin_arcsec,
        **inherited,
    ).to_properties_file(directory / margin_name)
    properties = {"obs_collection": name, "hats_primary_table_url": name, "default_margin": margin_name}
    CollectionProperties.model_validate(properties | {"all_margins": [margin_name]}).to_properties_file(directory)


def _select_margin_width(source: HatsFiles) -> tuple[int, float]:
    """Return the HEALPix order of the pixels that form the margin, and the width in arcseconds that they cover."""
    import hats
    from hats.pixel_math import healpix_shim

    width = DEFAULT_MARGIN_ARCSEC
    if source.margin_directory is not None:
        width = hats.catalog.TableProperties.read_from_dir(source.margin_directory).margin_threshold or width
    order = max(
        int(healpix_shim.margin2order(np.array(width / 60))),
        int(source.hats_catalogue.partition_info.get_highest_order()),
    )
    return order, min(width, 60 * float(healpix_shim.order2mindist(order)))


def _write_margin(catalogue: Any, table_paths: list[Path], order: int, directory: Path) -> int:
    """Copy each row to the margin of every other partition adjacent to its pixel at HEALPix `order`.

    One of `table_paths` is in memory at a time, so a margin partition has one file for each neighbour. Returns the
    number of rows written.
    """
    import hats
    from cdshealpix.nested import neighbours
    from hats.pixel_math import healpix_shim
    from pyarrow import parquet

    def get_first_subpixel(pixel: Any) -> int:
        return int(pixel.pixel) << 2 * (order - int(pixel.order))

    # Pixels outside the footprint have margins too, since another catalogue may have objects there.
    partitions = sorted(
        catalogue.get_healpix_pixels() + catalogue.generate_negative_tree_pixels(), key=get_first_subpixel
    )
    first_subpixels = np.array([get_first_subpixel(pixel) for pixel in partitions])
    position_columns = catalogue.catalog_info.ra_column, catalogue.catalog_info.dec_column
    written_partitions, row_count = set(), 0
    for table_index, path in enumerate(table_paths):
        table = parquet.ParquetFile(path).read()
        if not len(table):
            continue
        pixels = healpix_shim.radec2pix(order, *(table[name].to_numpy() for name in position_columns))
        neighbour_pixels = neighbours(pixels, order)  # (rows, 9), with -1 where a pixel has only seven neighbours.
        source_partitions = np.searchsorted(first_subpixels, pixels, "right") - 1
        destinations = np.searchsorted(first_subpixels, neighbour_pixels, "right") - 1
        is_copied = (neighbour_pixels >= 0) & (destinations != source_partitions[:, None])
        for destination in np.unique(destinations[is_copied]):
            rows = table.filter((is_copied & (destinations == destination)).any(axis=1))
            partition_directory = Path(
                str(hats.io.pixel_catalog_file(directory, partitions[destination], npix_suffix="/"))
            )
            partition_directory.mkdir(parents=True, exist_ok=True)
            parquet.write_table(rows, partition_directory / f"{table_index:08d}.parquet")
            written_partitions.add(destination)
            row_count += len(rows)
    (directory / "dataset").mkdir(parents=True, exist_ok=True)
    parquet.write_metadata(parquet.read_schema(table_paths[0]), directory / "dataset/_common_metadata")
    margin_pixels = [partitions[index] for index in sorted(written_partitions)]
    hats.catalog.PartitionInfo.from_healpix(margin_pixels).write_to_file(directory / "partition_info.csv")
    return row_count
