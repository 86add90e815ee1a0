"""The pictures and widgets of the lessons: a module for each. They share the switch and the panels of `source`."""
