"""The Refiner: sharper, calibrated PDFs from any estimator's."""
