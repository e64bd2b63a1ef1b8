from support.llama import folder, llama, model, own_folder, tunes  # noqa: F401
