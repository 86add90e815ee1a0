from vklab.cli.options import add_work, model_of  # noqa: F401
