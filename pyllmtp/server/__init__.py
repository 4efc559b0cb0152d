"""HTTP over the engine. Each dialect turns its request into a `Job`, and chunks into its reply."""
