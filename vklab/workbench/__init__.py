"""Users' own shaders: compiled, checked and timed in a child process, which may crash or hang.

battery/         the hard cases, and what becomes of one
check.py         which process runs them
review.py        a check and then a timing, for a notebook's cell
edits.py         a user's file in place of one of ours, as a variant; exercises.py has four with a fault
options.py       the options that describe such a shader
installation.py  what `vklab doctor` reports
"""
