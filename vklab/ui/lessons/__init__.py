"""The pictures and widgets of the lessons: a module for each. `source` has the switch and the panels that they share."""
