"""Charts (DataFrame in, altair out) and the widgets of the notebooks."""
