"""Label formats. Each has a module with a `reader.LabelReader`, listed in `registry.READER_CLASSES`."""
