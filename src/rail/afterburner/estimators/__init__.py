"""The estimators, and the chain of TPZ, the Refiner and the NNC."""
