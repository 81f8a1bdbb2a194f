"""Following a plan: the training data, samplers, solvers and `fit_plan`."""
