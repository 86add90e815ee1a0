"""Users' own shaders: compiled, checked and timed in a child process, which may crash or hang."""
