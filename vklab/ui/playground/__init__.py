"""The playground: controls give settings, a worker fills a survey of them, and the page draws it."""
