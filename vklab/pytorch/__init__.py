"""All that knows torch. `import vklab` loads only engine.py and implementation.py, which do not import it."""
