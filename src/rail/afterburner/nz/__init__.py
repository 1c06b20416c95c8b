"""Each tomographic bin's n(z) and its errors: stacked PDFs with a doubly robust correction from held-out spectra."""
