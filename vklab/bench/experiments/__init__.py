"""What the lessons measure: a module for each lesson. `registry` finds, runs, saves and loads the experiments."""
