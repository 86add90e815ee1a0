"""The playground: the controls give a view, a worker measures its cells into a survey, and the page draws that."""
