"""Score stronger baselines than RAIL's defaults, and simpler cuts than the NNC's. Requires the extra `anchors`.

python benchmarks/anchors.py [SECTION ...] [--sets dc2] [--keep DIR]
"""

import argparse
import importlib

import numpy as np
import qp
from another_field import drop_redshifts, load_or_fit_model
from catalogues import CROSS_FIELD_DATASETS, get_dataset, read_table
from running import StageRunner, add_keep_argument, format_pdf_scores, format_selection_scores, open_output_directory
from scipy.special import softmax
from scipy.stats import norm
from scoring import print_table

DEFAULT_DATASETS = ("vvds_vipers", "vvds_zcosmos", "dc2", "hsc")
XGBOOST_PARAMETERS = {"max_depth": 12, "learning_rate": 0.08, "subsample": 0.6, "objective": "reg:squarederror"}
NETWORK_COUNT, GAUSSIAN_COUNT, MIN_GAUSSIAN_WIDTH = 5, 8, 0.002


def make_rail_baseline(module, prefix, get_options):
    """Return a function that runs the RAIL estimator named `prefix` with the options `get_options(bands)`."""

    def run_baseline(name, output_directory):
        dataset, algorithm = get_dataset(name), importlib.import_module(f"rail.estimation.algos.{module}")
        runner = StageRunner(
            output_directory / dataset.train.stem, dataset.get_peer_options() | get_options(dataset.options["bands"])
        )
        model = runner(getattr(algorithm, f"{prefix}Informer"), f"{prefix}_anchor_model", input=dataset.train)
        return runner(
            getattr(algorithm, f"{prefix}Estimator"), f"{prefix}_anchor_{name}", model=model, input=dataset.test
        )

    return run_baseline


def run_mixture_density_networks(name, output_directory):
    """Fit five early-stopped mixture density networks of 3 × 128 units on magnitudes, colours and errors."""
    import keras
    from keras import ops

    dataset = get_dataset(name)
    train, test = read_table(dataset.train), read_table(dataset.test)

    def build_features(table):
        columns = []
        for band in dataset.options["bands"]:
            detected = train[band][np.abs(train[band]) < 50]
            columns.append(np.where(table[band] < 0, np.median(detected), np.minimum(table[band], detected.max())))
        errors = [np.log(np.nan_to_num(table[error], nan=1).clip(1e-3, 1)) for error in dataset.options["err_bands"]]
        return np.column_stack([*columns, *np.diff(columns, axis=0).clip(-1.5, 3.5), *errors])

    def compute_loss(redshift, output):
        logits, means, widths = ops.split(output, 3, axis=1)
        widths = ops.softplus(widths) + MIN_GAUSSIAN_WIDTH
        log_densities = ops.log_softmax(logits) - ops.log(widths) - ops.square((redshift - means) / widths) / 2
        return -ops.logsumexp(log_densities, axis=1)

    features, grid = build_features(train), np.linspace(0, 3, 301)
    centre, scale, density = features.mean(axis=0), features.std(axis=0), 0
    for seed in range(NETWORK_COUNT):
        keras.utils.set_random_seed(seed)
        hidden = [keras.layers.Dense(128, "silu") for _ in range(3)]
        network = keras.Sequential([*hidden, keras.layers.Dense(3 * GAUSSIAN_COUNT)])
        network.compile(keras.optimizers.Adam(0.002), compute_loss, steps_per_execution=32)
        indices = np.random.default_rng(seed).permutation(len(features))
        early_stopping = keras.callbacks.EarlyStopping(patience=20, restore_best_weights=True)
        callbacks = [early_stopping, keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=6)]
        examples = (features[indices] - centre) / scale, train["redshift"][indices, None]
        network.fit(*examples, batch_size=128, epochs=200, validation_split=0.1, callbacks=callbacks, verbose=0)
        logits, means, widths = np.split(np.asarray(network((build_features(test) - centre) / scale)), 3, axis=1)
        for weight, mean, width in zip(softmax(logits, axis=1).T, means.T, np.logaddexp(widths, 0).T, strict=True):
            density += weight[:, None] * norm.pdf(grid, mean[:, None], width[:, None] + MIN_GAUSSIAN_WIDTH)
    qp.interp.create_ensemble(grid, density + 1e-12).write_to(str(output_directory / "networks.hdf5"))
    return output_directory / "networks.hdf5"


BASELINES = {
    "networks": run_mixture_density_networks,
    "gpz": make_rail_baseline("gpz", "GPz", lambda bands: {"replace_error_vals": [0.1] * len(bands)}),
    "pzflow": make_rail_baseline(
        "pzflow_nf", "PZFlow", lambda bands: {"column_names": bands, "n_training_epochs": 200}
    ),
    "flexzboost": make_rail_baseline(
        "flexzboost", "FlexZBoost", lambda _: {"max_basis": 60, "regression_params": XGBOOST_PARAMETERS}
    ),
}


def compare_cuts(names, output_directory):
    """Print the outlier rate and NMAD of the best 75% under each ranking, for the same point estimate."""
    rows = []
    for name in names:
        table = read_table(get_dataset(name).test)
        result = load_or_fit_model(name, output_directory).predict(drop_redshifts(table), progress=False)
        rankings = {
            "zsigma": -result["zsigma"],
            "zconf": result["zconf"],
            "The PDF's own probability": result.get_pdfs().compute_inlier_probability(result["zphot"], 0.1),
            "The NNC": result["confidence"],
        }
        rows.append(
            {"Set": name}
            | {
                label: format_selection_scores(result["zphot"], table["redshift"], ranking)
                for label, ranking in rankings.items()
            }
        )
    print_table("The best 75%", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of cuts, {', '.join(BASELINES)} (default: all)")
    parser.add_argument(
        "--sets", nargs="+", choices=(*CROSS_FIELD_DATASETS, "dc2", "hsc", "hsc_bright"), default=DEFAULT_DATASETS
    )
    arguments = add_keep_argument(parser).parse_args()
    with open_output_directory(arguments.keep) as output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        for section in arguments.sections or ("cuts", *BASELINES):
            if section == "cuts":
                compare_cuts(arguments.sets, output_directory)
                continue
            for name in arguments.sets:
                scores = format_pdf_scores(
                    BASELINES[section](name, output_directory), read_table(get_dataset(name).test)["redshift"]
                )
                print_table(section, [{"Set": name} | scores])


if __name__ == "__main__":
    main()
